//! The tracer, against the card's own account of what it was sent.

use std::sync::{Arc, Mutex};

use bareverbs::trace::{Channel, Ending, Event, Reader, Timeline, Traced};
use bareverbs_model::{Card, Fabric};

use crate::harness::prelude::*;

/// Brings a new card of the lab's kind up, moves a message and closes it. It returns the trace.
fn live(lab: &Lab, is_traced: bool) -> Outcome<(Card, Vec<String>)> {
    let (card, lines) = (Fabric::new().add(lab.row.card)?, Arc::new(Mutex::new(Vec::new())));
    let (host, log) = (card.host_with(lab.row.host)?, lines.clone());
    let device = if is_traced {
        let mut reader = Reader::new();
        let platform = Traced::new(host, move |record| {
            let line = record.json().to_string();
            let is_same = reader.read(line.as_bytes()) == Ok(Some(*record));
            log.lock().unwrap().push(if is_same { line } else { format!("misread: {line}") });
        });
        Device::open_with(platform.card(7), &lab.row.profile)?
    } else {
        Device::open_with(host, &lab.row.profile)?
    };
    let bed = Bed::new([device.clone(), device], lab.row.port)?;
    let config = QpConfig::reliable().inline_bytes(16).low_latency(true);
    let (mut a, mut b) = Plan::of(config).connect::<Raw>(&bed)?;
    b.recv(0..1)?;
    a.post(Request::send(b"pushed"))?;
    b.ok(0)?;
    a.ok(0)?;
    a.talks_to(&mut b, 1..3)?;
    a.qp.query()?;
    drop((a, b, bed));
    Ok((card, std::mem::take(&mut lines.lock().unwrap())))
}

fn trimmed(bytes: &[u8]) -> Vec<u8> {
    bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].to_vec()
}

/// How much of a command or a reply a trace keeps.
const KEPT_BYTES: usize = 4096;

#[apply(case)]
fn a_trace_has_what_the_card_saw_and_changes_none_of_it(lab: &Lab) -> Outcome {
    let ((card, lines), (twin, _)) = (live(lab, true)?, live(lab, false)?);
    let seen = card.take_commands();
    assert!(seen.iter().map(|it| it.opcode).eq(twin.take_commands().iter().map(|it| it.opcode)));
    assert_eq!(card.fabric().now(), twin.fabric().now());

    // A card's log has one series of opcodes for both of its channels.
    let is_second =
        |channel| channel == Channel::Queue && !Habits::of(&lab.a).has_one_command_queue;
    let logged = |channel, opcode: u16| if is_second(channel) { opcode | 0x8000 } else { opcode };
    let (mut reader, mut timeline) = (Reader::new(), Timeline::new());
    let (mut sent, mut ended, mut live_bytes, mut text) =
        (seen.iter(), seen.iter(), 0, String::new());
    for line in &lines {
        let record = reader.read(line.as_bytes())?.expect(line);
        let step = timeline.explain(&record);
        match record.event {
            Event::Command { channel, opcode, message, mailbox, .. } => {
                let command = sent.next().expect(line);
                let input = if channel == Channel::Window || is_second(channel) {
                    message
                } else {
                    mailbox
                };
                assert_eq!(
                    (logged(channel, opcode), step.name()),
                    (command.opcode, command.name),
                    "{line}"
                );
                let kept = trimmed(&command.inbox[..command.inbox.len().min(KEPT_BYTES)]);
                assert!(input.starts_with(&kept), "{line}: {command:x?}");
            }
            Event::Reply { channel, opcode, status, message, mailbox, .. } => {
                let command = ended.next().expect(line);
                let output = if channel == Channel::Window { message } else { mailbox };
                assert_eq!(
                    (logged(channel, opcode), status as u8),
                    (command.opcode, command.status),
                    "{line}"
                );
                let kept = trimmed(&command.outbox[..command.outbox.len().min(KEPT_BYTES)]);
                assert!(output.starts_with(&kept), "{line}: {command:x?}");
            }
            Event::Read { space: trace::Space::Bar(_), .. }
            | Event::Write { space: trace::Space::Bar(0), .. }
            | Event::Doorbell { .. } => assert!(step.name().is_some(), "{step}"),
            Event::Alloc { size, .. } => live_bytes += size,
            Event::Free { size, .. } => live_bytes -= size,
            _ => {}
        }
        assert_eq!(record.card, 7);
        text += &format!("{step}\n");
    }
    assert_eq!((sent.len(), ended.len(), live_bytes), (0, 0, 0));
    assert_eq!(reader.finish()?, Ending::Whole);
    assert!(
        ["SendDoorbell ", "SEND_DOORBELL ", "KIND=SQ"].iter().any(|it| text.contains(it)),
        "{text}"
    );
    assert_eq!(text.contains("inline data 707573686564"), lab.row.pushes, "{text}");
    Ok(())
}
