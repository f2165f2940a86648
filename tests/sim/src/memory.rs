//! Local memory, and all else that differs between the two levels.

use bareverbs::raw::{self, Mr, Raw, Sge};
use bareverbs::{
    Access, Buf, Completion, GRH_BYTES, Gather, Level, Pd, Pool, QueuePair, Receiving, Rejected,
    Request, Safe, Scatter, Srq, Transport,
};

/// The most bytes in one part of a request. That is a few packets of the smallest MTU.
pub const PART: usize = 600;
/// How many parts each node has.
pub const PARTS: usize = 1536;

pub type Posted = Result<(), Rejected>;
pub type Receives<'a, L> = Vec<(u64, Scatter<'a, L>)>;

/// The bytes of request `id`. They start with that number, so no two requests have the same.
pub fn payload(id: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.max(8)];
    fastrand::Rng::with_seed(id).fill(&mut bytes);
    bytes[..8].copy_from_slice(&id.to_le_bytes());
    bytes.truncate(len);
    bytes
}

/// A level. Each posting method uses the call for one request if there is just one.
pub trait Memory: Level {
    const IS_SAFE: bool;
    type Store;
    /// One request's memory, as the reference keeps it.
    type Lent: Default;

    fn store(pd: &Pd, parts: usize) -> Self::Store;
    /// Registered copies of `parts`, after `lead` bytes for a route header.
    fn lend(store: &mut Self::Store, parts: &[&[u8]], lead: usize) -> Self::Lent;
    fn gather(lent: &mut Self::Lent) -> Gather<'_, Self>;
    fn scatter(lent: &mut Self::Lent) -> Scatter<'_, Self>;
    /// What the memory holds once its request has ended, with that completion or in silence.
    fn contents(store: &Self::Store, lent: &Self::Lent, done: Option<&Self::Completion>)
    -> Vec<u8>;
    fn release(store: &mut Self::Store, lent: Self::Lent);
    /// How many parts are free.
    fn spare(store: &mut Self::Store) -> usize;

    fn send<T: Transport>(qp: &mut QueuePair<T, Self>, all: Vec<Request<T, Self>>) -> Posted;
    fn receive<T: Receiving>(qp: &mut QueuePair<T, Self>, all: Receives<Self>) -> Posted;
    fn share<T: Transport>(srq: &mut Srq<T, Self>, all: Receives<Self>) -> Posted;
}

/// The posting methods, which differ only in being unsafe.
macro_rules! posts {
    ($($unsafe:tt)?) => {
        fn send<T: Transport>(qp: &mut QueuePair<T, Self>, all: Vec<Request<T, Self>>) -> Posted {
            $($unsafe)? {
                match <[_; 1]>::try_from(all) {
                    Ok([one]) => qp.post_send(one),
                    Err(all) => qp.post_sends(all),
                }
            }
        }

        fn receive<T: Receiving>(qp: &mut QueuePair<T, Self>, all: Receives<Self>) -> Posted {
            $($unsafe)? {
                match <[_; 1]>::try_from(all) {
                    Ok([(id, into)]) => qp.post_recv(id, into),
                    Err(all) => qp.post_recvs(all),
                }
            }
        }

        fn share<T: Transport>(srq: &mut Srq<T, Self>, all: Receives<Self>) -> Posted {
            $($unsafe)? {
                match <[_; 1]>::try_from(all) {
                    Ok([(id, into)]) => srq.post(id, into),
                    Err(all) => srq.post_all(all),
                }
            }
        }
    };
}

impl Memory for Safe {
    const IS_SAFE: bool = true;
    type Store = Pool;
    /// The buffer until it is posted, and its address.
    type Lent = (Option<Buf>, Option<usize>);

    fn store(pd: &Pd, parts: usize) -> Pool {
        pd.create_pool(parts, PART).unwrap()
    }

    fn lend(pool: &mut Pool, parts: &[&[u8]], _: usize) -> Self::Lent {
        let bufs = parts.iter().map(|it| pool.take_with(it).expect("no buffer should be lost"));
        let buf = bufs.reduce(Buf::chain);
        let address = buf.as_ref().map(|buf| buf.as_ptr().addr());
        (buf, address)
    }

    fn gather(lent: &mut Self::Lent) -> Gather<'_> {
        lent.0.take().map_or(Gather::none(), Gather::from)
    }

    fn scatter(lent: &mut Self::Lent) -> Scatter<'_> {
        lent.0.take().map_or(Scatter::none(), Scatter::from)
    }

    fn contents(_: &Pool, lent: &Self::Lent, done: Option<&Completion>) -> Vec<u8> {
        let buf = done.expect("every safe request should have a completion").buf();
        assert_eq!(buf.map(|buf| buf.as_ptr().addr()), lent.1, "another buffer came back");
        buf.map_or(Vec::new(), |buf| buf.parts().collect::<Vec<_>>().concat())
    }

    fn release(_: &mut Pool, _: Self::Lent) {}

    fn spare(pool: &mut Pool) -> usize {
        Vec::from_iter(std::iter::from_fn(|| pool.take().ok())).len()
    }

    posts!();
}

pub struct Slots {
    region: Mr,
    /// Where the free ones start.
    free: Vec<usize>,
}

impl Slots {
    /// An odd size, so that entries start at every alignment. An atomic's result needs none.
    const STRIDE: usize = GRH_BYTES + PART + 1;

    fn offset(&self, sge: &Sge) -> usize {
        (sge.address - self.region.remote().address) as usize
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.region.memory().cast::<u8>().as_ptr().wrapping_add(offset)
    }
}

// Posting is sound because the region outlives every queue, and a slot is free only while no
// outstanding request names it.
impl Memory for Raw {
    const IS_SAFE: bool = false;
    type Store = Slots;
    type Lent = Vec<Sge>;

    fn store(pd: &Pd, parts: usize) -> Slots {
        let region = pd.allocate(parts * Slots::STRIDE, Access::LOCAL_WRITE).unwrap();
        Slots { region, free: (0..parts).map(|index| index * Slots::STRIDE).collect() }
    }

    fn lend(slots: &mut Slots, parts: &[&[u8]], mut lead: usize) -> Vec<Sge> {
        let fill = |part: &&[u8]| {
            let (offset, lead) = (slots.free.pop().unwrap(), std::mem::take(&mut lead));
            assert!(lead + part.len() <= Slots::STRIDE);
            // SAFETY: the bytes fit the slot, which is inside the region and was free.
            unsafe { slots.at(offset + lead).copy_from(part.as_ptr(), part.len()) };
            slots.region.sge(offset, lead + part.len()).unwrap()
        };
        parts.iter().map(fill).collect()
    }

    fn gather(sges: &mut Vec<Sge>) -> Gather<'_, Raw> {
        if let [one] = sges[..] { one.into() } else { sges[..].into() }
    }

    fn scatter(sges: &mut Vec<Sge>) -> Scatter<'_, Raw> {
        if let [one] = sges[..] { one.into() } else { sges[..].into() }
    }

    fn contents(slots: &Slots, sges: &Vec<Sge>, _: Option<&raw::Completion>) -> Vec<u8> {
        // SAFETY: each entry is inside the region, and its request has ended.
        let part = |sge: &Sge| unsafe {
            std::slice::from_raw_parts(slots.at(slots.offset(sge)), sge.len as usize)
        };
        Vec::from_iter(sges.iter().map(part)).concat()
    }

    fn release(slots: &mut Slots, sges: Vec<Sge>) {
        sges.iter().for_each(|sge| slots.free.push(slots.offset(sge)));
    }

    fn spare(slots: &mut Slots) -> usize {
        slots.free.len()
    }

    posts!(unsafe);
}

/// A node's memory, with the reference's count of what is free.
pub struct Stock<L: Memory> {
    store: L::Store,
    pub free: usize,
}

/// Memory that has been taken from a [`Stock`].
pub struct Loan<L: Memory> {
    pub lent: L::Lent,
    parts: usize,
}

impl<L: Memory> Stock<L> {
    pub fn new(pd: &Pd, parts: usize) -> Self {
        Self { store: L::store(pd, parts), free: parts }
    }

    pub fn lend(&mut self, parts: &[&[u8]], lead: usize) -> Loan<L> {
        self.free -= parts.len();
        Loan { lent: L::lend(&mut self.store, parts, lead), parts: parts.len() }
    }

    pub fn release(&mut self, loan: Loan<L>) {
        self.free += loan.parts;
        L::release(&mut self.store, loan.lent);
    }

    /// Takes back the memory of a request that has ended, and returns what it holds.
    pub fn settle(&mut self, loan: Loan<L>, done: Option<&L::Completion>) -> Vec<u8> {
        let contents = L::contents(&self.store, &loan.lent, done);
        self.release(loan);
        contents
    }

    pub fn assert_none_lost(&mut self) {
        let spare = L::spare(&mut self.store);
        assert!(spare >= self.free, "buffers are lost: {spare} of {} are free", self.free);
    }

    pub fn assert_whole(&mut self) {
        assert_eq!((L::spare(&mut self.store), self.free), (PARTS, PARTS), "buffers are lost");
    }
}
