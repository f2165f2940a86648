//! The card holds a driver to the limits that it reports.

use bareverbs::Mtu;
use bareverbs::mlx4::layout::*;
use bareverbs_model::Rule;

use crate::driver::*;
use crate::rings::*;

fn reported(driver: &mut Driver) -> QueryDevice {
    driver.must(Opcode::QUERY_DEV_CAP, 0, []);
    driver.load(driver.outbox)
}

/// Connected ends whose contexts allow messages of two to these powers.
fn with_longest(logs: [u8; 2]) -> [End; 2] {
    let mut ends = End::apart(ServiceType::RC);
    for (end, log) in ends.iter_mut().zip(logs) {
        end.context.set(QpContext::LOG_MAX_MESSAGE, log);
    }
    End::join(ends)
}

#[test]
fn a_message_past_the_contexts_longest_fails_at_its_sender() {
    let [mut a, b] = with_longest([11, 30]);
    assert_eq!(a.write_to(b.buffer, KEY, 2048), None);
    assert_eq!(a.write_to(b.buffer, KEY, 2052), Some(Syndrome::LOCAL_LENGTH));
}

#[test]
fn a_message_past_the_receivers_longest_is_refused_by_it() {
    for opcode in [SendOpcode::WRITE, SendOpcode::READ, SendOpcode::SEND] {
        let [mut a, mut b] = with_longest([30, 11]);
        for (length, outcome) in [(2048, None), (2052, Some(Syndrome::REMOTE_INVALID_REQUEST))] {
            b.post_receive();
            let segments: [&[u8]; 2] = [&remote(b.buffer, KEY), &data(a.buffer, length, KEY)];
            let segments = &segments[usize::from(opcode == SendOpcode::SEND)..];
            assert_eq!(a.run(opcode, segments), outcome, "{opcode:?}");
        }
    }
}

#[test]
fn a_context_cannot_allow_longer_messages_than_the_card() {
    let [mut a, _] = End::apart(ServiceType::RC);
    let log = reported(&mut a.driver).get(QueryDevice::LOG_MAX_MESSAGE);
    a.context.set(QpContext::LOG_MAX_MESSAGE, log + 1);
    a.driver.must(Opcode::RST2INIT_QP, QPN.0, a.mailbox());
    assert_eq!(a.driver.command(Opcode::INIT2RTR_QP, QPN.0, a.mailbox()), Status::BAD_PARAMETER);
    assert_eq!(a.driver.broken(), [Rule::BadParameter]);
}

#[test]
fn a_work_queue_cannot_be_longer_than_reported() {
    for size in [QpContext::LOG_SQ_SIZE, QpContext::LOG_RQ_SIZE] {
        let [mut a, _] = End::apart(ServiceType::RC);
        a.context.set(size, reported(&mut a.driver).get(QueryDevice::LOG_MAX_QP_SIZE) + 1);
        a.driver.command(Opcode::RST2INIT_QP, QPN.0, a.mailbox());
        assert_eq!(a.driver.broken(), [Rule::BadParameter]);
    }
}

#[test]
fn a_group_cannot_count_more_members_than_its_entry_holds() {
    let driver = &mut Driver::open();
    let room = (1 << profile().get(InitHca::LOG_MULTICAST_ENTRY)) - MulticastEntry::SIZE;
    let most = (room / MulticastMember::SIZE) as u32;
    let entry = |members| MulticastEntry::ZERO.with(MulticastEntry::MEMBERS, members);
    driver.must(Opcode::WRITE_MCG, 0, entry(most));
    assert_eq!(driver.command(Opcode::WRITE_MCG, 0, entry(most + 1)), Status::BAD_PARAMETER);
    assert_eq!(driver.broken(), [Rule::BadParameter]);
}

#[test]
fn a_packet_past_the_links_mtu_is_lost() {
    let [mut a, b] = End::pair();
    let port = SetPort::ZERO.with(SetPort::SET_MTU, true).with(SetPort::MTU, Mtu::B512.code());
    a.driver.must(Opcode::SET_PORT, 1, port);
    assert_eq!(a.write_to(b.buffer, KEY, 512), None);
    a.post(SendOpcode::WRITE, &[&remote(b.buffer, KEY), &data(a.buffer, 1024, KEY)]);
    a.driver.sleep(std::time::Duration::from_secs(1));
    assert_eq!(a.poll().as_ref().map(syndrome), Some(Some(Syndrome::RETRY_EXCEEDED)));
}
