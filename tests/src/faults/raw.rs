//! Firmware commands and descriptors that a test rig makes up.

use bareverbs::bnxt_re::layout as bnxt;
use bareverbs::mlx4::Command;
use bareverbs::mlx4::layout::{self as mellanox, Opcode};
use bareverbs::mlx5::{self, layout as connectx};

use crate::harness::prelude::*;

#[apply(case)]
fn staging_touches_no_register_until_its_one_doorbell(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::reliable().low_latency(true)).connect::<Raw>(lab)?;
    b.recv(0..3)?;
    let (requests, mut staged) = (a.messages(0..3), a.qp.stage_sends());
    // SAFETY: the harness keeps the memory.
    let add = || requests.into_iter().try_for_each(|request| unsafe { staged.add(request) });
    assert_eq!(lab.watches[0].stores(add), (Ok(()), vec![]));
    assert_eq!(lab.watches[0].stores(|| staged.ring()).1.len(), 1);
    b.gets(0..3)
}

#[apply(case)]
fn a_raw_command_gets_the_firmwares_answer_or_its_refusal(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Raw>()?;
    let (device, qpn) = (&lab.a, a.qp.qpn().0);
    // SAFETY: the commands change nothing.
    let [unknown, oversized, foreign] = unsafe {
        if device.info().family == Family::BnxtRe {
            let (mut command, mut answer) = (bnxt::IdCommand::ZERO, bnxt::QpAnswer::ZERO);
            command.set(bnxt::IdCommand::ID, qpn);
            bnxt_re::command(device, bnxt::Opcode::QUERY_QP, &mut command.0, &mut answer.0)?;
            assert_eq!(answer.get(bnxt::QpAnswer::STATE), bnxt::QpState::RTS);

            let (kind, mut reply) = (bnxt::RequestKind(0x7777), bnxt::ReplyHeader::ZERO);
            let unknown = bnxt_re::request(device, kind, &mut [0; 16], &mut reply.0);
            assert_eq!(reply.get(bnxt::ReplyHeader::STATUS), bnxt::RequestStatus::NOT_SUPPORTED);
            let oversized = bnxt_re::request(device, kind, &mut [0; 4097], &mut []);
            [unknown, oversized, Command::new(Opcode::NOP).run(device).map(drop)]
        } else if device.info().family == Family::Mlx5 {
            use connectx::{CommandHead, QpCommand, QpContext};
            let head = |opcode| {
                CommandHead::ZERO.with(CommandHead::OPCODE, opcode).with(CommandHead::NUMBER, qpn).0
            };
            let mut answer = QpCommand::ZERO;
            mlx5::command(device, &head(connectx::Opcode::QUERY_QP), &mut answer.0)?;
            assert_eq!(answer.get(QpCommand::CONTEXT).get(QpContext::REMOTE_QPN), b.qp.qpn());

            let unknown = mlx5::command(device, &head(connectx::Opcode(0xabc)), &mut [0; 16]);
            assert_matches!(unknown, Err(Error::Command { status: 2, syndrome: 1.., .. }));
            let oversized = mlx5::command(device, &head(connectx::Opcode::NOP), &mut [0; 4113]);
            [unknown, oversized, Command::new(Opcode::NOP).run(device).map(drop)]
        } else {
            // Both families start the answer alike.
            let mut answer = mellanox::QpMailbox::ZERO;
            Command::new(Opcode::QUERY_QP).input_modifier(qpn).output(&mut answer.0).run(device)?;
            let context = answer.get(mellanox::QpMailbox::CONTEXT);
            assert_eq!(context.get(mellanox::QpContext::REMOTE_QPN), b.qp.qpn());

            let hash = |gid: u8| Command::new(Opcode::MGID_HASH).input(&[gid; 16]).run(device);
            assert!(hash(0xff)? == hash(0xff)? && hash(0xff)? != hash(0xf7)?);
            [
                Command::new(Opcode(0xabc)).run(device).map(drop),
                Command::new(Opcode::NOP).input(&[0; 4097]).run(device).map(drop),
                bnxt_re::request(device, bnxt::RequestKind::VER_GET, &mut [0; 24], &mut []),
            ]
        }
    };
    assert!(matches!(unknown, Err(Error::Command { .. })), "{unknown:?}");
    assert_matches!(oversized, Err(Error::TooLarge { what: Quantity::BufferBytes, asked, limit, .. }) if asked == limit + 1);
    assert!(matches!(foreign, Err(Error::Invalid(_))), "{foreign:?}");
    // A strict card may count the unknown command as a mistake.
    lab.cards[0].take_violations();
    a.talks_to(&mut b, 0..2)
}
