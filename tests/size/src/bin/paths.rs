//! Every way to post and to poll, in an image that does not link if one of them can panic.
//!
//! The panic handler calls a function that exists nowhere. The linker drops the handler only if
//! nothing calls it. Queues and requests come from outside, so the compiler can rule out no case.
#![no_std]
#![no_main]

use core::hint::black_box;
use core::iter;

use bareverbs::hal::{MappedRegisters, Mmio};
use bareverbs::raw::Raw;
use bareverbs::{
    Completions, Cq, Datagram, Level, Notify, Pool, QueuePair, Reliable, Request, Safe, Scatter,
    SendQueue, Srq, Xrc,
};

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn posting_or_polling_can_panic() -> !;
    }
    posting_or_polling_can_panic()
}

/// A value that the compiler knows nothing about.
fn any<T>() -> T {
    // SAFETY: the image is never run.
    unsafe { black_box(core::ptr::dangling::<T>()).read_volatile() }
}

/// Keeps a result, and leaves out what dropping it would do.
fn keep<T>(value: T) {
    core::mem::forget(black_box(value));
}

/// A transport changes no more than one check of a send, which XRC has, and the room for a route
/// header, which datagrams have. All else is in the request.
macro_rules! posts {
    ($level:ty) => {
        let (qp, request) = (any::<&mut QueuePair<Xrc, $level>>, any::<Request<_, _>>);
        keep(qp().post_send(request()));
        keep(qp().post_sends(iter::repeat_with(request).take(any())));
        keep(qp().send_room());

        let (qp, scatter) = (any::<&mut QueuePair<Datagram, $level>>, any::<Scatter<$level>>);
        let scatters = || iter::repeat_with(|| (any(), scatter())).take(any());
        keep(qp().post_recv(any(), scatter()));
        keep(qp().post_recvs(scatters()));
        keep(qp().recv_room());

        let srq = any::<&mut Srq<Datagram, $level>>;
        keep(srq().post(any(), scatter()));
        keep(srq().post_all(scatters()));
    };
}

#[inline(never)]
fn polls<L: Level>() {
    let cq = any::<&mut Cq<L>>;
    keep(cq().poll());
    keep(cq().poll_into(any::<&mut Completions<16, L>>()));
    keep(cq().arm(any::<Notify>()));
}

#[unsafe(no_mangle)]
fn _start() {
    posts!(Safe);
    // SAFETY: the image is never run.
    unsafe {
        posts!(Raw);
        let mut staged = any::<&mut SendQueue<Reliable, Raw>>().stage();
        keep(staged.add(any()));
        keep(staged.add_descriptor(any(), any()));
    }
    polls::<Safe>();
    polls::<Raw>();
    drop(black_box(any::<&mut Pool>().take_with(any())));
    // A doorbell may be a call through this.
    keep::<&dyn Mmio>(any::<&MappedRegisters>());
}
