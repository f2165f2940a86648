//! What differs between the two levels, so that one test body runs at both.

use std::collections::HashMap;
use std::ops::Deref;

use bareverbs::raw::{self, Mr, Raw, Sge};
use bareverbs::{
    Access, Buf, Completion, GRH_BYTES, Gather, Level, Opcode, Pd, Pool, QueuePair, Receiving,
    Rejected, Request, Result, Safe, Scatter, Srq, Transport,
};

/// What memory holds before the card writes it.
const JUNK: u8 = 0xee;

/// Which request some memory is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Recv(u64),
    Read(u64),
}

/// A completion, with a copy of what its request brought in.
#[derive(Debug)]
pub struct Done {
    completion: raw::Completion,
    pub data: Vec<u8>,
    /// The bytes before a datagram's payload.
    pub header: [u8; GRH_BYTES],
}

impl Deref for Done {
    type Target = raw::Completion;

    fn deref(&self) -> &raw::Completion {
        &self.completion
    }
}

type Posted = Result<(), Rejected>;
type Receives<L> = Vec<(u64, Scatter<'static, L>)>;

/// A level, with the registered memory that requests use at that level.
pub trait Kit: Level {
    const IS_SAFE: bool;
    type Store;

    /// Memory for `count` outgoing and `count` incoming parts of up to `size` bytes.
    fn store(pd: &Pd, count: usize, size: usize) -> Result<Self::Store>;
    /// A registered copy of `parts`, one entry for each.
    fn gather(store: &mut Self::Store, parts: &[&[u8]]) -> Result<Gather<'static, Self>>;
    /// Room with one entry for each of `lens`, after `lead` bytes for a route header.
    fn scatter(
        store: &mut Self::Store,
        purpose: Purpose,
        lens: &[usize],
        lead: usize,
    ) -> Result<Scatter<'static, Self>>;
    fn finish(store: &mut Self::Store, completion: Self::Completion) -> Done;

    fn post<T: Transport>(qp: &mut QueuePair<T, Self>, request: Request<T, Self>) -> Posted;
    fn post_all<T: Transport>(qp: &mut QueuePair<T, Self>, all: Vec<Request<T, Self>>) -> Posted;
    fn receive<T: Receiving>(qp: &mut QueuePair<T, Self>, all: Receives<Self>) -> Posted;
    fn share<T: Transport>(srq: &mut Srq<T, Self>, all: Receives<Self>) -> Posted;
}

fn chain(parts: impl Iterator<Item = Result<Buf>>) -> Result<Buf> {
    parts.reduce(|first, rest| Ok(first?.chain(rest?))).expect("a list has a part")
}

impl Kit for Safe {
    const IS_SAFE: bool = true;
    type Store = Pool;

    fn store(pd: &Pd, count: usize, size: usize) -> Result<Pool> {
        pd.create_pool(2 * count, size)
    }

    fn gather(pool: &mut Pool, parts: &[&[u8]]) -> Result<Gather<'static>> {
        chain(parts.iter().map(|part| pool.take_with(part))).map(Gather::from)
    }

    fn scatter(pool: &mut Pool, _: Purpose, lens: &[usize], _: usize) -> Result<Scatter<'static>> {
        chain(lens.iter().map(|&len| pool.take_with(&vec![JUNK; len]))).map(Scatter::from)
    }

    fn finish(_: &mut Pool, completion: Completion) -> Done {
        let data = completion.buf().map(|buf| buf.parts().collect::<Vec<_>>().concat());
        let header = completion.buf().map_or([0; GRH_BYTES], |buf| *buf.route_header());
        Done { completion: *completion, data: data.unwrap_or_default(), header }
    }

    fn post<T: Transport>(qp: &mut QueuePair<T>, request: Request<T>) -> Posted {
        qp.post_send(request)
    }

    fn post_all<T: Transport>(qp: &mut QueuePair<T>, all: Vec<Request<T>>) -> Posted {
        qp.post_sends(all)
    }

    fn receive<T: Receiving>(qp: &mut QueuePair<T>, all: Receives<Self>) -> Posted {
        qp.post_recvs(all)
    }

    fn share<T: Transport>(srq: &mut Srq<T>, all: Receives<Self>) -> Posted {
        srq.post_all(all)
    }
}

/// Slots of one region, used in turn: the first half for what goes out, the second for what comes in.
pub struct Slots {
    region: Mr,
    count: usize,
    stride: usize,
    turns: [usize; 2],
    incoming: HashMap<Purpose, (usize, Vec<Sge>)>,
}

impl Slots {
    fn fill(&mut self, incoming: bool, bytes: &[u8]) -> Result<Sge> {
        assert!(bytes.len() <= self.stride, "the test's plan has smaller buffers");
        let half = usize::from(incoming);
        let offset = (half * self.count + self.turns[half] % self.count) * self.stride;
        self.turns[half] += 1;
        // SAFETY: the slot is inside the region, and a test has at most `count` of a half in flight.
        unsafe { self.at(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.region.sge(offset, bytes.len())
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.region.memory().cast::<u8>().as_ptr().wrapping_add(offset)
    }
}

// Posting is sound because every entry names a region that owns its memory, so the card loses
// access before that is freed, and because a slot is read only once its request has completed.
impl Kit for Raw {
    const IS_SAFE: bool = false;
    type Store = Slots;

    fn store(pd: &Pd, count: usize, size: usize) -> Result<Slots> {
        let stride = (GRH_BYTES + size).next_multiple_of(8);
        let region = pd.allocate(2 * count * stride, Access::LOCAL_WRITE)?;
        Ok(Slots { region, count, stride, turns: [0; 2], incoming: HashMap::new() })
    }

    fn gather(slots: &mut Slots, parts: &[&[u8]]) -> Result<Gather<'static, Raw>> {
        let sges: Vec<_> = parts.iter().map(|it| slots.fill(false, it)).collect::<Result<_>>()?;
        Ok(if let [one] = sges[..] { one.into() } else { (&*sges.leak()).into() })
    }

    fn scatter(
        slots: &mut Slots,
        purpose: Purpose,
        lens: &[usize],
        lead: usize,
    ) -> Result<Scatter<'static, Raw>> {
        let lens =
            lens.iter().enumerate().map(|(part, len)| if part == 0 { len + lead } else { *len });
        let sges: Vec<_> =
            lens.map(|len| slots.fill(true, &vec![JUNK; len])).collect::<Result<_>>()?;
        slots.incoming.insert(purpose, (lead, sges.clone()));
        Ok(if let [one] = sges[..] { one.into() } else { (&*sges.leak()).into() })
    }

    fn finish(slots: &mut Slots, completion: raw::Completion) -> Done {
        let purpose = match completion.opcode() {
            Opcode::Recv => Some(Purpose::Recv(completion.id())),
            Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd => {
                Some(Purpose::Read(completion.id()))
            }
            _ => None,
        };
        let (lead, sges) = purpose.and_then(|it| slots.incoming.remove(&it)).unwrap_or_default();
        let mut data = Vec::new();
        for sge in sges {
            let at = slots.at((sge.address - slots.region.remote().address) as usize);
            // SAFETY: the entry is inside the region, and its request has completed.
            data.extend(unsafe { std::slice::from_raw_parts(at, sge.len as usize) });
        }
        let header = data.first_chunk().copied().unwrap_or([0; GRH_BYTES]);
        data.truncate(completion.bytes() as usize);
        Done { completion, data: data.split_off(lead.min(data.len())), header }
    }

    fn post<T: Transport>(qp: &mut raw::QueuePair<T>, request: raw::Request<T>) -> Posted {
        // SAFETY: see above.
        unsafe { qp.post_send(request) }
    }

    fn post_all<T: Transport>(qp: &mut raw::QueuePair<T>, all: Vec<raw::Request<T>>) -> Posted {
        // SAFETY: see above.
        unsafe { qp.post_sends(all) }
    }

    fn receive<T: Receiving>(qp: &mut raw::QueuePair<T>, all: Receives<Self>) -> Posted {
        // SAFETY: see above.
        unsafe { qp.post_recvs(all) }
    }

    fn share<T: Transport>(srq: &mut raw::Srq<T>, all: Receives<Self>) -> Posted {
        // SAFETY: see above.
        unsafe { srq.post_all(all) }
    }
}
