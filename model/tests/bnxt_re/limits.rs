//! The card holds a driver to the limits that it and its drivers report.

use bareverbs::bnxt_re::layout::*;
use bareverbs_model::Rule;

use crate::rings::*;

/// The buffer is far shorter, so a length that is allowed fails too, but for its memory.
#[test]
fn a_message_past_one_gibibyte_fails_at_its_sender() {
    for (length, is_too_long) in [(1 << 30, false), ((1 << 30) + 4, true)] {
        let [mut a, b] = End::pair(RC);
        let status = a.write_to(b.target(), length);
        assert_eq!(status == SendStatus::LOCAL_LENGTH, is_too_long, "{status:?}");
    }
}

#[test]
fn no_step_can_allow_more_reads_than_reported() {
    use {ModifyQp as M, QpChanges as C};
    let [mut a, b] = End::pair(RC);
    a.driver.must(Opcode::QUERY_FUNC, CommandHeader::ZERO);
    let most = a.driver.load::<RoceLimits>(a.driver.outbox).get(RoceLimits::MAX_OUTGOING_READS);
    let step = a.step(QpState::RTS, &b).with(M::CHANGES, C::ZERO.with(C::OUTGOING_READS, true));
    let allowing = |reads| step.with(M::OUTGOING_READ_ENTRIES, outgoing_read_entries(reads) as u8);
    a.driver.must(Opcode::MODIFY_QP, allowing(most));
    assert_ne!(a.driver.status(Opcode::MODIFY_QP, allowing(most + 1)), CommandStatus::OK);
    assert_eq!(a.driver.broken(), [Rule::BadParameter]);
}
