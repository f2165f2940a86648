//! The buffers of all connections. More are registered as they are needed, and given up again.

use std::time::{Duration, Instant};

use bareverbs::{Buf, Error, Frozen, Pd, Pool, Result};

/// The most that is registered at a time, beyond the first pool.
const LARGEST_POOL: usize = 16 << 20;
/// How many are kept at hand, which saves their pool's atomic operations.
const SPARE: usize = 64;
/// How long a failure to register more stands.
pub const RETRY: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Buffers {
    spare: Vec<Buf>,
    pools: Vec<Pool>,
    pub size: usize,
    pd: Pd,
    refusal: Option<(Error, Instant)>,
}

impl Buffers {
    pub fn new(pd: &Pd, count: usize, size: usize) -> Result<Self> {
        let pools = vec![pd.create_pool(count, size)?];
        Ok(Self { spare: Vec::with_capacity(SPARE), pools, size, pd: pd.clone(), refusal: None })
    }

    /// A buffer of any length.
    #[inline]
    pub fn take(&mut self) -> Result<Buf> {
        self.spare.pop().map_or_else(|| self.take_from_pool(), Ok)
    }

    /// The older pools go first, so that the newer ones empty.
    fn take_from_pool(&mut self) -> Result<Buf> {
        match self.pools.iter_mut().find_map(|pool| pool.take().ok()) {
            Some(buf) => Ok(buf),
            None => self.grow(),
        }
    }

    /// Adds half as many again, or as many of those as a limit on locked memory allows.
    #[cold]
    fn grow(&mut self) -> Result<Buf> {
        if let Some((error, _)) = self.refusal.filter(|(_, at)| at.elapsed() < RETRY) {
            return Err(error);
        }
        let mut count = (self.count() / 2).min(LARGEST_POOL / self.size).max(1);
        loop {
            match self.pd.create_pool(count, self.size) {
                Ok(pool) => return self.pools.push_mut(pool).take(),
                Err(error) if count == 1 => {
                    return Err(self.refusal.insert((error, Instant::now())).0);
                }
                Err(_) => count /= 2,
            }
        }
    }

    /// Takes back one that `take` has given.
    #[inline]
    pub fn keep(&mut self, buf: Buf) {
        if self.spare.len() < SPARE {
            self.spare.push(buf);
        }
    }

    /// Gives up the pools, but the first, of which no buffer is in use.
    pub fn shrink(&mut self) -> Vec<Pool> {
        self.spare.clear();
        self.pools.extract_if(1.., |pool| pool.available() == pool.count()).collect()
    }

    pub fn frozen(&self, bytes: &[u8]) -> Option<Frozen> {
        self.pools.iter().find_map(|pool| pool.frozen(bytes))
    }

    pub fn count(&self) -> usize {
        self.pools.iter().map(Pool::count).sum()
    }
}
