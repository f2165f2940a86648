//! Each mistake that is particular to this card, made on purpose.

use bareverbs::bnxt_re::layout::*;
use bareverbs_model::Rule;

use crate::driver::*;
use crate::rings::*;

/// The rules that a request breaks, which the card must also refuse.
fn refused(driver: &mut Driver, kind: RequestKind, request: impl AsRef<[u8]>) -> Vec<Rule> {
    assert_ne!(driver.request(kind, request).unwrap(), RequestStatus::OK);
    driver.broken()
}

/// The same for a command.
fn denied(driver: &mut Driver, opcode: Opcode, command: impl AsRef<[u8]>) -> Vec<Rule> {
    assert_ne!(driver.status(opcode, command), CommandStatus::OK);
    driver.broken()
}

#[test]
fn a_backing_store_must_be_whole_large_enough_and_marked() {
    use BackingTable as T;
    let mistakes: [fn(&mut Driver); 6] = [
        |driver| driver.store.set(T::FAST_RINGS[1].present, false),
        |driver| driver.store.set(T::CQ.entry_size, 32),
        |driver| driver.store.set(T::TIMER.entries.unwrap(), 31),
        |driver| driver.store.set(T::SLOW_RING.entries.unwrap(), 129),
        |driver| driver.store.set(ConfigureBackingStore::QP_FOR_QP1, 0),
        |driver| driver.write(driver.store.get(T::QP.address), [0; 512]),
    ];
    for mistake in mistakes {
        let mut driver = Driver::cold();
        driver.reset();
        mistake(&mut driver);
        let store = driver.store;
        let broken = refused(&mut driver, RequestKind::FUNC_BACKING_STORE_CFG, store);
        assert_eq!(broken, [Rule::BackingStore]);
    }
}

#[test]
fn a_backing_store_that_is_reused_is_noticed() {
    let [mut a, _] = End::apart(RC);
    a.driver.write(a.driver.store.get(BackingTable::QP.address), [0; 4 * PAGE]);
    a.driver.status(Opcode::DESTROY_QP, id(a.qpn));
    assert_eq!(a.driver.broken(), [Rule::BackingStore]);
}

#[test]
fn each_stage_of_bring_up_needs_the_one_before() {
    use RequestKind as K;
    let driver = &mut Driver::cold();
    assert_eq!(refused(driver, K::FUNC_DRV_RGTR, []), [Rule::CommandOrder]);
    driver.reset();
    assert_eq!(refused(driver, K::VNIC_ALLOC, []), [Rule::CommandOrder]);
    driver.demand(K::FUNC_DRV_RGTR, []);
    assert_eq!(refused(driver, K::VNIC_ALLOC, []), [Rule::BackingStore]);
    driver.demand(K::FUNC_BACKING_STORE_CFG, driver.store);
    assert_eq!(refused(driver, K::VNIC_ALLOC, []), [Rule::Unreserved]);
    driver.boot();
    assert_eq!(denied(driver, Opcode::ADD_GID, []), [Rule::CommandOrder]);
}

#[test]
fn a_request_must_wait_for_the_last_reply() {
    let mut driver = Driver::cold();
    (0..2).for_each(|_| driver.start_request(RequestKind::VER_GET, []));
    assert_eq!((driver.reply(), driver.broken()), (None, vec![Rule::CommandProtocol]));
}

#[test]
fn an_unknown_request_is_a_question_but_an_unknown_command_is_a_mistake() {
    let driver = &mut Driver::open();
    assert_eq!(driver.request(RequestKind(0x777), []), Some(RequestStatus::NOT_SUPPORTED));
    assert_eq!(denied(driver, Opcode(0x77), []), [Rule::UnknownCommand]);
}

#[test]
fn nothing_may_go_while_something_uses_it() {
    let [mut a, _] = End::apart(Shape { shares_receives: true, ..RC });
    let (driver, used) = (&mut a.driver, [Rule::ObjectInUse]);
    let ring = FreeRing::ZERO.with(FreeRing::KIND, RingKind::NOTIFICATION);
    assert_eq!(refused(driver, RequestKind::RING_FREE, ring.with(FreeRing::RING, FIRST)), used);
    assert_eq!(refused(driver, RequestKind::STAT_CTX_FREE, id(FIRST.into())), used);
    assert_eq!(refused(driver, RequestKind::VNIC_FREE, id(FIRST.into())), used);
    assert_eq!(denied(driver, Opcode::DESTROY_CQ, id(a.cq)), used);
    assert_eq!(denied(driver, Opcode::DESTROY_SRQ, id(a.srq)), used);
    assert_eq!(denied(driver, Opcode::DEINITIALIZE_FW, []), used);
    assert_eq!(refused(driver, RequestKind::FUNC_DRV_UNRGTR, []), used);
}

#[test]
fn a_ring_needs_its_last_two_pages_marked() {
    use CreateCq as C;
    let driver = &mut Driver::open();
    let (list, pages) = (driver.allocate(PAGE), driver.allocate(2 * PAGE));
    let paging = CompactPaging::ZERO.with(CompactPaging::LEVELS, 1);
    let cq = C::ZERO.with(C::ADDRESS, list).with(C::PAGING, paging).with(C::ENTRIES, 256);
    let [valid, last, next_to_last] = [1, 3, 5];
    for (marks, broken) in [
        ([next_to_last, 0], &[Rule::PageAbsent][..]),
        ([last, valid], &[Rule::PageAbsent]),
        ([valid, last], &[Rule::BadParameter]),
        ([next_to_last, last], &[]),
    ] {
        let entries = [pages | marks[0], (pages + PAGE as u64) | marks[1]].map(u64::to_le_bytes);
        driver.write(list, entries.as_flattened());
        driver.status(Opcode::CREATE_CQ, cq.with(C::NOTIFICATION_RING, FIRST));
        assert_eq!(driver.broken(), broken);
    }
}

#[test]
fn a_transition_takes_exactly_the_fields_that_firmware_wants() {
    let [mut a, b] = End::apart(RC);
    a.driver.must(Opcode::MODIFY_QP, a.step(QpState::INIT, &b));
    for (state, field, given) in
        [(QpState::RTR, QpChanges::DMAC, false), (QpState::RTS, QpChanges::PATH_MTU, true)]
    {
        let step = a.step(state, &b);
        let wrong = step.with(ModifyQp::CHANGES, step.get(ModifyQp::CHANGES).with(field, given));
        assert_eq!(denied(&mut a.driver, Opcode::MODIFY_QP, wrong), [Rule::BadParameter]);
        a.driver.must(Opcode::MODIFY_QP, step);
    }
}

#[test]
fn a_doorbell_needs_its_page_its_queue_and_its_epoch() {
    let [a, _b] = End::pair(RC);
    let sends = doorbell(DoorbellKind::SQ, a.qpn, 0, DEPTH);
    for (page, doorbell, rule) in [
        (DOORBELL_PAGE + 1, sends, Rule::WrongDoorbellPage),
        (DOORBELL_PAGE, sends.with(Doorbell::ID, a.qpn + 1), Rule::ObjectState),
        (DOORBELL_PAGE, sends.with(Doorbell::INDEX, DEPTH), Rule::BadIndex),
        (DOORBELL_PAGE, sends.with(Doorbell::EPOCH, true), Rule::BadIndex),
        (DOORBELL_PAGE, doorbell(DoorbellKind::CQ, a.cq, 1, CQ_DEPTH), Rule::BadIndex),
        (DOORBELL_PAGE, doorbell(DoorbellKind::CQ_ARM_ENABLE, a.cq, 0, 1), Rule::WrongDoorbellPage),
        (DOORBELL_PAGE, sends.with(Doorbell::KIND, DoorbellKind::PUSH_START), Rule::RegisterAccess),
    ] {
        a.driver.ring(page, doorbell);
        assert_eq!(a.driver.broken(), [rule], "{doorbell:?}");
    }
}

#[test]
fn a_request_whose_length_is_not_that_of_its_pieces_is_malformed() {
    let [mut a, b] = End::pair(RC);
    assert_eq!(a.run(rdma(WqeOpcode::WRITE, b.target(), 9), 8), SendStatus::LOCAL_OPERATION);
    assert_eq!(a.driver.broken(), [Rule::MalformedWqe]);
}

#[test]
fn the_search_entry_must_have_the_right_sequence_numbers() {
    let [mut a, b] = End::pair(RC);
    a.psn += 1;
    assert_eq!(a.write_to(b.target(), 8), SendStatus::LOCAL_OPERATION);
    assert_eq!(a.driver.broken(), [Rule::PsnSearch]);
}

#[test]
fn a_card_serves_no_atomic_until_the_bus_allows_it() {
    let [mut a, b] = End::pair(RC);
    assert_eq!(a.run(fetch_add(b.target(), 1), 8), SendStatus::REMOTE_ACCESS);
    assert_eq!(b.driver.broken(), [Rule::AtomicsOff]);
}

#[test]
fn roce_needs_a_filter() {
    let [mut a, mut b] = End::pair(RC);
    let filter = FreeFilter::ZERO.with(FreeFilter::FILTER, FIRST.into());
    b.driver.demand(RequestKind::CFA_L2_FILTER_FREE, filter);
    a.post(rdma(WqeOpcode::WRITE, b.target(), 8), 8);
    assert_eq!((a.poll(), b.driver.broken()), (None, vec![Rule::CommandOrder]));
}
