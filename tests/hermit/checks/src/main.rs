//! Tries `bareverbs-hermit` on served cards. The argument says what to do, and the last line of a
//! pass is `passed`.

mod memory;

use std::error::Error;
use std::ptr::NonNull;
use std::time::Duration;
use std::{env, thread};

use bareverbs::hal::{MappedRegisters, conformance};
use bareverbs::{Access, Device, Profile, QpConfig, Request};
use bareverbs_hermit::Error::{Busy, NoCard};
use bareverbs_hermit::{cards, open};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// opensm may still be booting, in another guest.
const PATIENCE: Duration = Duration::from_secs(600);

fn main() -> Outcome {
    match env::args().nth(1).as_deref() {
        Some("traffic") => traffic()?,
        Some("memory") => memory::run()?,
        Some("no-card") => no_card()?,
        Some("peer") => peer()?,
        other => return Err(format!("there is no check called {other:?}").into()),
    }
    println!("passed");
    Ok(())
}

fn active(device: Device) -> Outcome<Device> {
    device.wait_until_active(1, PATIENCE)?;
    Ok(device)
}

/// Needs two cards.
fn traffic() -> Outcome {
    let [first, second] = cards()?[..] else { return Err("there are not two cards".into()) };
    println!("found {first} and {second}");
    // One lies in the low part of the heap, and the other above 4 GiB.
    let a = active(open()?)?;
    let ballast = memory::fill_low_heap(&second)?;
    // SAFETY: the check keeps that memory for as long as the window lives.
    conformance::mmio(|base, size| unsafe { MappedRegisters::new(base, size) })?;
    conformance::platform(&mut second.claim()?)?;
    let b = active(open()?)?;
    assert!(matches!(open(), Err(Busy { card, .. }) if card == first));
    let tally = bareverbs_traffic::between(&a, &b)?;
    own_memory(&b)?;
    drop(ballast);
    let cores = thread::available_parallelism()?.get();
    thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(|| assert_eq!(bareverbs_traffic::between(&a, &b).unwrap(), tally));
        }
    });

    drop(b);
    let again = thread::spawn(move || second.open_with(&Profile::small()));
    let b = active(again.join().expect("opening does not panic")?)?;
    assert_eq!(bareverbs_traffic::between(&b, &a)?, tally);
    let (operations, bytes) = (tally.operations, tally.bytes);
    println!("summary: checked {operations} operations and {bytes} bytes; cores: {cores}");
    Ok(())
}

/// A card reads memory of the program's own: from the stack's small pages into the heap's large ones.
fn own_memory(device: &Device) -> Outcome {
    let on_stack: [u8; 10_000] = std::array::from_fn(|index| (index % 251) as u8);
    let mut in_heap = vec![0xff; on_stack.len() + 2];
    let (pd, mut cq) = (device.create_pd()?, device.create_raw_cq(32)?);
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
    qp.connect(&qp.endpoint()?)?;
    // SAFETY: both arrays outlive their regions, and are left alone until the read has completed.
    unsafe {
        let from = pd.register(NonNull::from(&on_stack[..]), Access::REMOTE_READ)?;
        let into = pd.register(NonNull::from(&mut in_heap[..]), Access::LOCAL_WRITE)?;
        qp.post_send(Request::read(into.sge(1, on_stack.len())?, from.remote()))?;
        cq.wait(PATIENCE)?.check()?;
    }
    assert!(in_heap == [&[0xff], &on_stack[..], &[0xff]].concat(), "the read went wrong");
    Ok(())
}

fn no_card() -> Outcome {
    assert_eq!(cards()?, []);
    let error = open().expect_err("there is no card");
    assert_eq!(error, NoCard);
    println!("summary: {error}");
    Ok(())
}

/// The server for `tests/guest/verbs-peer`.
fn peer() -> Outcome {
    let device = active(open()?)?;
    let server = bareverbs_traffic::Server::new(&device)?;
    println!("listening at {}", server.address());
    let tally = server.serve(PATIENCE).map_err(|failure| failure.to_string())?;
    println!("summary: checked {} operations and {} bytes", tally.operations, tally.bytes);
    Ok(())
}
