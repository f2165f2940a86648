//! The buffers of one queue, which may be more than one memory region holds.

use bareverbs::{Buf, Error, Pd, Pool};

/// A NetXtreme's region ends at 1 GiB if its pages are small, and each buffer has some room before it.
const POOL_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub struct Buffers(Vec<Pool>);

impl Buffers {
    pub fn new(pd: &Pd, count: usize, size: usize) -> Result<Self, Error> {
        let each = (POOL_BYTES / size.max(1)).max(1);
        let pools =
            (0..count).step_by(each).map(|made| pd.create_pool(each.min(count - made), size));
        pools.collect::<Result<_, _>>().map(Self)
    }

    pub fn take(&mut self) -> Result<Buf, Error> {
        let mut taken = Err(Error::Invalid("there are no buffers"));
        for pool in &mut self.0 {
            taken = taken.or_else(|_| pool.take());
        }
        taken
    }
}
