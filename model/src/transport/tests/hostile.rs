use super::rig::*;
use crate::transport::*;
use crate::wire::{Aeth, Bth, Headers, Opcode, Reth, Transport};

/// Sends card 0 a packet with a good CRC, as if from card 1.
fn forge(rig: &mut Rig, headers: Headers, payload: usize) {
    let address = rig.address_of(0);
    let port = rig.cards[1].port();
    let (jack, envelope) = (port.jack(), output::envelope(port, &address, QPN).unwrap());
    let mut frame = rig.switch.frame();
    frame.build(&envelope, headers, payload);
    frame.seal(jack.layer());
    assert!(rig.switch.inject(jack, frame.bytes()));
    rig.settle();
}

fn headers_for(opcode: Opcode, ahead: u32) -> Headers {
    let bth =
        Bth::ZERO.with(Bth::OPCODE, opcode).with(Bth::PKEY, 0xffff).with(Bth::DESTINATION, QPN);
    Headers::new(bth.with(Bth::PSN, bareverbs::Psn(0xff_fff0_u32.wrapping_add(ahead))))
}

#[test]
fn a_response_of_the_wrong_kind_or_length_is_a_bad_response() {
    for (operation, opcode, payload) in [
        (write(0), Opcode::READ_RESPONSE_ONLY, 8),
        (Operation::Read(remote(0)), Opcode::READ_RESPONSE_ONLY, 12),
        (Operation::Read(remote(0)), Opcode::READ_RESPONSE_FIRST, 8),
        (Operation::Read(remote(0)), Opcode::ATOMIC_ACKNOWLEDGE, 0),
    ] {
        let mut rig = Rig::pair(Service::Rc);
        rig.cards[1].engine.destroy(QPN);
        rig.cards[0].post(0, operation, &[sge(0, 8)]);
        rig.settle();
        forge(&mut rig, headers_for(opcode, 0), payload);
        assert_eq!(rig.cards[0].front.sent, [(0, Status::BadResponse)]);
        assert!(rig.cards[0].front.memory == pattern(0));
    }
}

#[test]
fn packets_out_of_their_messages_order_or_length_are_invalid_requests() {
    for (opcode, payload) in [
        (Opcode::WRITE_LAST, 8),
        (Opcode::WRITE_ONLY, 8),
        (Opcode::SEND_FIRST, 8),
        (Opcode(0x1f), 0),
    ] {
        let mut rig = Rig::pair(Service::Rc);
        forge(&mut rig, headers_for(opcode, 0), payload);
        assert_eq!(rig.cards[0].front.events, [QpEvent::InvalidRequest]);
    }
}

#[test]
fn no_packet_panics_or_keeps_a_request_from_completing_once() {
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (service, transport) = [
            (Service::Rc, Transport::RC),
            (Service::Uc, Transport::UC),
            (Service::Ud, Transport::UD),
        ][seed as usize % 3];
        let mut rig = Rig::connected(seed, Medium::ALL[seed as usize % 5], service, |_| {});
        rig.cards[1].engine.destroy(QPN);
        for tag in 0..8 {
            let atomic = Operation::FetchAdd { remote: remote(0), add: 1 };
            let choices = [(Operation::Send, 600), (Operation::Read(remote(0)), 512), (atomic, 8)];
            let (operation, length) = choices[random.usize(..3)];
            rig.cards[0].post(tag, operation, &[sge(0, length)]);
            rig.cards[0].expect(tag, &[sge(0, 600)]);
        }
        for _ in 0..30 {
            let mut headers = headers_for(Opcode(random.u8(..26)), random.i32(-2..6) as u32);
            headers.bth.set(Bth::TRANSPORT, transport);
            headers.aeth = Aeth(random.u32(..).to_be_bytes()).with(Aeth::DETAIL, random.u8(..5));
            headers.deth.set(crate::wire::Deth::QKEY, QKEY);
            let length = [0, 8, 256, 512, 1 << 31, u32::MAX][random.usize(..6)];
            let address = [0, 8, u64::MAX - 7][random.usize(..3)];
            headers.reth = Reth::ZERO
                .with(Reth::ADDRESS, address)
                .with(Reth::KEY, KEY)
                .with(Reth::LENGTH, length);
            forge(&mut rig, headers, [0, 0, 8, 256, 257][random.usize(..5)]);
        }
        rig.cards[0].engine.fail(QPN);
        rig.run();
        assert!(rig.cards[0].front.sent.iter().map(|entry| entry.0).eq(0..8), "seed {seed}");
        assert!(rig.cards[0].front.received.iter().map(|entry| entry.0).eq(0..8), "seed {seed}");
    }
}
