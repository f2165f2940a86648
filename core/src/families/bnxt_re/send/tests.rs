//! What no software card can show: none is of the P4 generation.

extern crate std;

use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;
use std::boxed::Box;
use std::vec;

use super::*;
use crate::backend::{self, Allocator, Dma, Id, QpSpec, Service, Services};
use crate::families::bnxt_re::layout::Chip;
use crate::families::bnxt_re::queues::{Context, Dialect};
use crate::hal::{BusAddr, Clock, MappedRegisters, Region};
use crate::queue::{FIRST, Ring};
use crate::{Limits, QpSizes, Qpn};

const P4: Chip = Chip(0x16d7);

struct Stopped;

impl Clock for Stopped {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn pause(&self, _: Duration) {}
}

fn leak<T>(value: T) -> &'static mut T {
    Box::leak(Box::new(value))
}

/// A send ring, and how often it has had its queue pair modified.
fn ring(chip: Chip, service: Service) -> (SendRing, &'static AtomicU32) {
    let memory = vec![MaybeUninit::uninit(); 1 << 18].leak();
    let bus = BusAddr(memory.as_ptr().addr() as u64);
    // SAFETY: there is no card, and the doorbell is a word that is never freed.
    let (region, doorbell) = unsafe {
        let word = NonNull::from(leak(0u64)).cast();
        (&*leak(Region::for_dma(memory, bus, 4096)), leak(MappedRegisters::new(word, 8)))
    };
    let dma = Dma { source: region, limit: BusAddr::MAX };
    let services = Services { private: Allocator(region), dma, clock: &Stopped };
    let limits = Limits { qps: 4, queue_depth: 1000, send_sges: 6, ..Limits::default() };
    let dialect =
        Dialect { chip, has_msn_table: false, is_variable: false, has_exact_depths: false, limits };
    let context = leak(Context::new(services, doorbell, 0, dialect).unwrap());

    let id = Id { number: 0, handle: 0 };
    let sizes =
        QpSizes { send_depth: 16, recv_depth: 0, send_sges: 1, recv_sges: 0, inline_bytes: 0 };
    let spec = QpSpec {
        service,
        pd: id,
        send_cq: id,
        recv_cq: id,
        srq: None,
        sizes,
        low_latency: false,
        is_qp1: false,
    };
    let count = &*leak(AtomicU32::new(0));
    let modify = leak(move |handle| _ = count.fetch_add(handle, Relaxed));
    let memory = leak(context.qp_memory(&spec).unwrap());
    // SAFETY: the context and the memory are never freed.
    match unsafe { context.qp_rings(Qpn(1), memory, Some(Nudge { modify, handle: 1 })) }.send {
        backend::SendRing::BnxtRe(ring) => (ring, count),
        #[allow(unreachable_patterns, reason = "it may be the only family")]
        _ => unreachable!(),
    }
}

/// The figure is rdma-core's. The rounds take the request numbers across their wrap.
#[test]
fn a_p4_datagram_queue_is_modified_after_each_0x400000_sends_and_counts_anew_after_a_reset() {
    let (mut ring, count) = ring(P4, Service::Datagram);
    for _ in 0..2 {
        for round in 1..=3 {
            let due = FIRST.wrapping_add(round * 0x40_0000);
            assert_eq!(ring.open(due - 19, 16), 16);
            assert_eq!((ring.open(due - 3, 16), count.load(Relaxed)), (3, round - 1));
            assert_eq!((ring.open(due, 16), count.load(Relaxed)), (16, round));
        }
        ring.reset();
        assert_eq!((ring.open(FIRST, 16), count.swap(0, Relaxed)), (16, 3));
    }
}

#[test]
fn no_other_queue_is() {
    for (chip, service) in [(P4, Service::Reliable), (Chip::BCM57508, Service::Datagram)] {
        let (mut ring, count) = ring(chip, service);
        assert_eq!((ring.open(FIRST.wrapping_add(STALL), 16), count.load(Relaxed)), (16, 0));
    }
}
