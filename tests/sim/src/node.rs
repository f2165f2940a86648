//! One of the two machines: its device, and the queues that its links share.

use std::time::Duration;

use bareverbs::hal::Interrupt;
use bareverbs::{Cq, Cqs, Device, Notify, Pd, Profile};
use bareverbs_model::{Card, HostOptions};
use fastrand::Rng;

use crate::ledger::Inboxes;
use crate::memory::{Memory, PARTS, Stock};
use crate::plain::PlainHost;
use crate::queues::{Kind, Shared};

/// How many completion queues a node has.
pub const CQS: usize = 3;

/// Opens a card in a random host. Its counters may be close to a wrap.
pub fn open(card: &Card, profile: Profile, random: &mut Rng) -> Device {
    let options = HostOptions::new()
        .page_size([4 << 10, 16 << 10, 64 << 10][random.usize(..3)])
        .interrupt([Interrupt::MsiX, Interrupt::None][random.usize(..2)]);
    let first = [1 << 24, 1 << 31, 0u32][random.usize(..3)].wrapping_sub(random.u32(..100));
    let (host, profile) = (card.host_with(options).unwrap(), profile.first_index(first));
    let device = match random.bool() {
        true => Device::open_with(host, &profile).unwrap(),
        // SAFETY: the simulation has one thread, and opens one device on this host.
        false => Device::open_with(unsafe { PlainHost::new(host) }, &profile).unwrap(),
    };
    device.wait_until_active(1, Duration::from_secs(10)).unwrap();
    device
}

pub struct Queue<L: Memory> {
    pub cq: Cq<L>,
    /// What it was armed for, and the first identifier that was posted after that.
    pub armed: Option<(Notify, u64)>,
}

pub struct SharedQueue<L: Memory> {
    pub srq: Shared<L>,
    pub kind: Kind,
    pub depth: u32,
    pub sges: u32,
    /// Where an XRC queue completes.
    pub cq: Option<usize>,
    pub inboxes: Inboxes<L>,
    /// Whether all of those are still posted. A queue pair that ends may take some with it, unseen.
    pub is_exact: bool,
}

pub struct Node<L: Memory> {
    pub queues: [Queue<L>; CQS],
    pub shared: [Option<SharedQueue<L>>; 2],
    pub stock: Stock<L>,
    pub pd: Pd,
}

impl<L: Memory> Node<L> {
    pub fn new(device: &Device) -> Self {
        let pd = device.create_pd().unwrap();
        let queue = |()| Queue { cq: Cq::new(device, 1.into()).unwrap(), armed: None };
        let (queues, stock) = ([(); CQS].map(queue), Stock::new(&pd, PARTS));
        Self { queues, shared: [None, None], stock, pd }
    }

    pub fn cqs(&mut self, [send, recv]: [usize; 2]) -> Cqs<'_, L> {
        if send == recv {
            return (&mut self.queues[send].cq).into();
        }
        let [send, recv] = self.queues.get_disjoint_mut([send, recv]).unwrap();
        (&mut send.cq, &mut recv.cq).into()
    }
}
