//! What the ConnectX-4 makes of a driver's mistakes. They come through our driver's raw calls.

use std::time::Duration;

use bareverbs::layout::Layout;
use bareverbs::mlx5::layout::*;
use bareverbs::raw::Request;
use bareverbs::{Device, Error, Gather, QpConfig, Remote, Rkey};
use bareverbs_model::{Card, Fabric, Model, Resources, Rule};

fn open() -> (Card, Device) {
    let card = Fabric::new().add(Model::Mlx5).unwrap();
    let device = card.open().unwrap();
    (card, device)
}

fn head(opcode: Opcode, number: u32) -> CommandHead {
    CommandHead::ZERO.with(CommandHead::OPCODE, opcode).with(CommandHead::NUMBER, number)
}

fn run(device: &Device, command: &[u8]) -> Result<(), Error> {
    // SAFETY: a software card reaches only the memory that its host has mapped.
    unsafe { bareverbs::mlx5::command(device, command, &mut [0; 512]) }
}

fn rules(card: &Card) -> Vec<Rule> {
    card.take_violations().iter().map(|violation| violation.rule()).collect()
}

#[test]
fn a_wrong_command_is_refused_and_its_rule_is_named() {
    let (card, device) = open();
    let (pd, cq) = (device.create_pd().unwrap(), device.create_cq(64).unwrap());
    let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
    let created = card.take_commands().into_iter().rfind(|it| it.opcode == Opcode::CREATE_CQ.0);
    let (mut new_cq, cqn) = created.map(|it| (it.inbox, it.output as u32)).unwrap();
    let without_pages = new_cq[..PAGE_LIST].to_vec();
    new_cq[PAGE_LIST + 7] |= 0x40;
    let plain = |opcode, number| head(opcode, number).0.to_vec();
    for (command, rule) in [
        (plain(Opcode(0x7777), 0), Rule::UnknownCommand),
        (plain(Opcode::ENABLE_HCA, 0), Rule::CommandOrder),
        (plain(Opcode::CREATE_QP, 0), Rule::CommandProtocol),
        (plain(Opcode::DESTROY_QP, 0x7777), Rule::ObjectState),
        (plain(Opcode::DESTROY_CQ, cqn), Rule::ObjectInUse),
        (without_pages, Rule::PageAbsent),
        (new_cq, Rule::Misaligned),
    ] {
        assert!(matches!(run(&device, &command), Err(Error::Command { .. })), "{rule:?}");
        assert_eq!(rules(&card), [rule]);
    }
    drop((qp, cq, pd, device));
    assert_eq!((rules(&card), card.resources()), (vec![], Resources::default()));
}

#[test]
fn a_malformed_wqe_fails_its_queue_pair() {
    let remote = Remote { address: 0, rkey: Rkey(0) };
    for (opcode, bytes) in [(SendOpcode::WRITE, 16), (SendOpcode::FETCH_ADD, 32)] {
        let (card, device) = open();
        device.wait_until_active(1, Duration::from_secs(1)).unwrap();
        let (pd, mut cq) = (device.create_pd().unwrap(), device.create_raw_cq(8).unwrap());
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
        qp.connect(&qp.endpoint().unwrap()).unwrap();
        let mut wqe = qp.describe_send(&Request::write(Gather::none(), remote)).unwrap();
        let control = ControlSegment::read_padded(&wqe).with(ControlSegment::OPCODE, opcode);
        wqe[..ControlSegment::SIZE].copy_from_slice(&control.0);
        // SAFETY: it names no memory.
        unsafe { qp.stage_sends().add_descriptor(0, &wqe[..bytes]).unwrap() };
        let failed = cq.wait(Duration::from_secs(1)).unwrap();
        assert_eq!(failed.status(), bareverbs::Status::LocalOperation, "{opcode:?}");
        assert_eq!(rules(&card), [Rule::MalformedWqe], "{opcode:?}");
    }
}
