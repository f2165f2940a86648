//! The cards hold a driver to the limits that they report.

use bareverbs::mthca::layout::*;
use bareverbs_model::{Fabric, Rule};

use crate::BOTH;
use crate::driver::*;
use crate::rings::*;

#[test]
fn a_message_past_the_contexts_longest_fails_at_its_sender() {
    for model in BOTH {
        let mut ends = End::apart(model, ServiceType::RC, 10);
        ends[0].context.set(QpContext::LOG_MAX_MESSAGE, 11);
        let [mut a, mut b] = End::join(ends);
        b.post_receives(2);
        a.post(&[a.send(2052)]);
        assert_eq!(a.results(), [(0, Some(Syndrome::LOCAL_LENGTH))], "{model}");
    }
}

#[test]
fn a_group_cannot_have_more_members_than_reported() {
    for model in BOTH {
        let driver = &mut Driver::booted(&Fabric::new().add(model).unwrap());
        driver.must(Opcode::QUERY_DEV_CAP, 0, []);
        let limits: QueryDevice = driver.load(driver.outbox);
        let most = 1 << limits.get(QueryDevice::LOG_MAX_GROUP_MEMBERS);
        driver.must(Opcode::INIT_HCA, 0, driver.profile().with(InitHca::LOG_MULTICAST_ENTRY, 11));
        let member = MulticastMember::ZERO.with(MulticastMember::VALID, true).0;
        let entry =
            |members| [&MulticastEntry::ZERO.0[..], &member.repeat(members), &[0; 4]].concat();
        driver.must(Opcode::WRITE_MCG, 0, entry(most));
        assert_eq!(driver.command(Opcode::WRITE_MCG, 0, entry(most + 1)), Status::BAD_PARAMETER);
        assert_eq!(driver.broken(), [Rule::BadParameter], "{model}");
    }
}
