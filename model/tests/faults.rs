//! Faults under the real driver, on every model.

use std::sync::mpsc;
use std::time::Duration;

use bareverbs::layout::Layout;
use bareverbs::{Cq, Device, Event, Pool, PortEvent, QpConfig, QueuePair, Request, Status};
use bareverbs_model::wire::{Aeth, LinkLayer};
use bareverbs_model::{Card, Fabric, FabricOptions, Fault, Model, When};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_millis(80);

struct End {
    qp: QueuePair,
    cq: Cq,
    pool: Pool,
    pd: bareverbs::Pd,
    device: Device,
    card: Card,
}

fn pair(fabric: &Fabric, model: Model) -> Outcome<[End; 2]> {
    let end = || -> Outcome<End> {
        let card = fabric.add(model)?;
        let device = card.open()?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(64)?);
        let qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
        Ok(End { qp, cq, pool: pd.create_pool(8, 64)?, pd, device, card })
    };
    let (a, b) = (end()?, end()?);
    let quick = bareverbs::QpAttributes::new().timeout(8);
    a.qp.connect_with(&b.qp.endpoint()?, &quick)?;
    b.qp.connect_with(&a.qp.endpoint()?, &quick)?;
    Ok([a, b])
}

/// Sends a message, and returns how its send and its receive end.
fn send([a, b]: &mut [End; 2]) -> Outcome<[Status; 2]> {
    b.qp.post_recv(0, b.pool.take()?)?;
    b.cq.arm(bareverbs::Notify::Any)?;
    a.qp.post_send(Request::send(a.pool.take_with(b"a message")?))?;
    let sent = a.cq.wait(PATIENCE)?.status();
    b.cq.wait_for_event(PATIENCE)?;
    Ok([sent, b.cq.wait(PATIENCE)?.status()])
}

fn on_each_model(test: impl Fn(&Fabric, &mut [End; 2]) -> Outcome) {
    for &model in Model::ALL {
        let fabric = Fabric::new();
        let outcome = pair(&fabric, model).and_then(|mut ends| test(&fabric, &mut ends));
        outcome.unwrap_or_else(|error| panic!("{model}: {error}"));
    }
}

/// All that can be seen of a run under a fault, up to its first failure.
fn story(model: Model, fault: Fault, when: When, seed: u64) -> (String, Vec<(Fault, u64)>) {
    let fabric = Fabric::with(FabricOptions::new().seed(seed));
    let mut ends = pair(&fabric, model).unwrap();
    let (tap, packets) = mpsc::channel();
    fabric.set_tap(move |packet| _ = tap.send((packet.time, packet.bytes.to_vec())));
    fabric.inject(fault, when);
    let mut rounds = Vec::new();
    while rounds.len() < 60 && rounds.last().is_none_or(|it| *it == Ok([Status::Success; 2])) {
        let created = ends[0].device.create_cq(4).map_err(Into::into);
        rounds.push(created.and_then(|_| send(&mut ends)).map_err(|error| error.to_string()));
    }
    let packets: Vec<_> = packets.try_iter().collect();
    let commands = ends[0].card.take_commands();
    let commands: Vec<_> = commands.iter().map(|it| (it.opcode, it.status)).collect();
    let seen =
        (format!("{rounds:?} {packets:?} {commands:?} {:?}", fabric.now()), fabric.strikes());
    fabric.clear_faults();
    seen
}

#[test]
fn each_fault_strikes_on_cue_or_by_its_seed_and_the_same_seed_gives_the_same_run() {
    let names = "command-status command-hang allocation dma removal fatal send-status \
        receive-status malformed-cqe cq-overrun lost-interrupt spurious-interrupt link-flap \
        packet-loss packet-duplication packet-reordering packet-corruption";
    for (&model, name) in Model::ALL.iter().flat_map(|it| names.split(' ').map(move |n| (it, n))) {
        let spec: bareverbs_model::FaultSpec = format!("{name},nth=3").parse().unwrap();
        // Each card has its own third occasion.
        let (_, struck) = story(model, spec.fault, spec.when, 0);
        assert!(matches!(struck[..], [(_, 1 | 2)]), "{model} {spec}: {struck:?}");

        let run = |seed| story(model, spec.fault, When::Rate(0.2), seed);
        let first = run(1);
        assert!(!first.1.is_empty() && first == run(1), "{model} {name}");
        assert!((2..9).any(|seed| first != run(seed)), "{model} {name}");
    }
}

#[test]
fn a_receive_fails_with_the_chosen_status_and_its_sender_hears_of_it() {
    for (status, heard) in [
        (Status::LocalLength, Status::RemoteInvalidRequest),
        (Status::LocalProtection, Status::RemoteOperation),
        (Status::LocalAccess, Status::RemoteOperation),
        (Status::General, Status::RemoteOperation),
    ] {
        on_each_model(|_, ends| {
            ends[1].card.inject(Fault::ReceiveStatus(status), When::Nth(2));
            assert_eq!([send(ends)?, send(ends)?], [[Status::Success; 2], [heard, status]]);
            Ok(())
        });
    }
}

#[test]
fn a_link_that_flaps_is_down_for_its_time_and_a_connection_outlives_it() {
    on_each_model(|fabric, ends| {
        while ends[0].device.next_event()?.is_some() {}
        let (start, down) = (fabric.now(), Duration::from_millis(3));
        ends[0].card.inject(Fault::LinkFlap(down), When::Nth(1));
        assert_eq!(send(ends)?, [Status::Success; 2]);
        assert!((down..2 * down).contains(&(fabric.now() - start)));
        let events: Vec<_> = std::iter::from_fn(|| ends[0].device.next_event().unwrap()).collect();
        assert!(
            events.starts_with(&[PortEvent::Down, PortEvent::Active].map(|it| Event::Port(1, it))),
            "{events:?}"
        );
        Ok(())
    });
}

#[test]
fn a_fatal_error_is_reported() {
    on_each_model(|_, ends| {
        ends[0].card.inject(Fault::Fatal, When::Nth(2));
        send(ends)?;
        let error = send(ends).unwrap_err();
        assert_eq!(error.downcast_ref(), Some(&bareverbs::Error::DeviceGone));
        Ok(())
    });
}

#[test]
fn long_messages_take_the_same_packets_whether_or_not_they_are_watched() {
    for &model in Model::ALL {
        let run = |watched: bool| -> Outcome<_> {
            let fabric = Fabric::new();
            let [mut a, mut b] = pair(&fabric, model)?;
            let (tap, seen) = mpsc::channel();
            if watched {
                fabric.set_tap(move |_| _ = tap.send(()));
            }
            let before = fabric.statistics().packets;
            let mut pools = [a.pd.create_pool(1, 1 << 20)?, b.pd.create_pool(1, 1 << 20)?];
            for length in [9_000, 65_536, 70_001, 1 << 20] {
                let bytes: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
                // With no receive yet, the first burst is refused and sent again.
                a.qp.post_send(Request::send(pools[0].take_with(&bytes)?))?;
                b.qp.post_recv(0, pools[1].take()?)?;
                a.cq.wait(Duration::from_secs(5))?.check()?;
                let arrived = b.cq.wait(PATIENCE)?.into_buf().unwrap();
                assert!(arrived.parts().collect::<Vec<_>>().concat() == bytes, "{model} {length}");
            }
            let packets = fabric.statistics().packets - before;
            assert!(!watched || seen.try_iter().count() as u64 == packets);
            Ok((packets, fabric.now()))
        };
        assert_eq!(run(false).unwrap(), run(true).unwrap(), "{model}");
    }
}

#[test]
fn a_card_counts_only_its_own_packets() {
    on_each_model(|fabric, ends| {
        ends[1].card.inject(Fault::PacketDuplication, When::Always);
        send(ends)?;
        assert_eq!((fabric.statistics().packets, fabric.statistics().duplicated), (2, 1));
        assert_eq!([&ends[0], &ends[1]].map(|end| end.card.faults_fired()), [0, 1]);
        Ok(())
    });
}

#[test]
fn the_message_number_of_acknowledgements_can_start_near_its_wrap() {
    on_each_model(|fabric, ends| {
        let (tap, numbers) = mpsc::channel();
        fabric.set_tap(move |packet| {
            let crcs = if packet.layer == LinkLayer::InfiniBand { 6 } else { 4 };
            let last = &packet.bytes[packet.bytes.len() - crcs - Aeth::SIZE..];
            _ = tap.send(Aeth::read_from(last).unwrap().get(Aeth::MSN));
        });
        ends[1].card.preset_counters(u64::MAX - 1);
        (0..3).try_for_each(|_| send(ends).map(drop))?;
        assert_eq!(numbers.try_iter().skip(1).step_by(2).collect::<Vec<_>>(), [0xff_ffff, 0, 1]);
        Ok(())
    });
}
