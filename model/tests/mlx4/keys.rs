//! Regions, windows and re-registration.

use bareverbs::mlx4::layout::*;
use bareverbs::{Lkey, Rkey};

use crate::driver::*;
use crate::rings::*;

const INDEX: u32 = 300;
const OWN_KEY: u32 = INDEX << KEY_ROTATION;
const DENIED: Option<Syndrome> = Some(Syndrome::REMOTE_ACCESS);

#[test]
fn a_region_is_reached_through_pages_of_any_size() {
    for shift in [12, 14, 16] {
        let [mut a, mut b] = End::pair();
        let size = 1u64 << shift;
        let [second, first] = [size as usize; 2].map(|size| b.driver.allocate(size));
        let start = 0x7000_0000 + size - 3;
        let entry = region(INDEX, start, 8)
            .with(Mpt::PHYSICAL, false)
            .with(Mpt::PAGE_SHIFT, shift)
            .with(Mpt::MTT_OFFSET, b.driver.list(&[first, second]));
        b.driver.must(Opcode::SW2HW_MPT, INDEX, entry);
        a.driver.write(a.buffer, b"abcdefgh");
        assert_eq!(a.write_to(start, OWN_KEY, 8), None);
        assert_eq!(b.driver.read(first + size - 3, 3), b"abc");
        assert_eq!(b.driver.read(second, 6), b"defgh\0");
    }
}

#[test]
fn a_key_is_checked_for_its_tag_domain_rights_and_bounds() {
    let changes: [fn(Mpt) -> Mpt; 5] = [
        |entry| entry.with(Mpt::KEY, INDEX | 1 << 24),
        |entry| entry.with(Mpt::PD, PD + 1),
        |entry| entry.with(Mpt::REMOTE_WRITE, false),
        |entry| entry.with(Mpt::LENGTH, 7),
        |entry| entry.with(Mpt::START, entry.get(Mpt::START) + 1),
    ];
    for change in changes {
        let [mut a, mut b] = End::pair();
        b.driver.must(Opcode::SW2HW_MPT, INDEX, change(region(INDEX, b.buffer, 8)));
        assert_eq!(a.write_to(b.buffer, OWN_KEY, 8), DENIED);
        assert_eq!(b.driver.event_types(), [EventType::QP_ACCESS_ERROR]);
    }
}

#[test]
fn an_entry_that_is_edited_in_place_is_live_after_a_sync() {
    let [mut a, mut b] = End::pair();
    b.driver.must(Opcode::SW2HW_MPT, INDEX, region(INDEX, b.buffer, 8));
    b.driver.must(Opcode::HW2SW_MPT, INDEX, []);
    let place = b.driver.in_table(7, u64::from(INDEX) * Mpt::SIZE as u64);
    let entry = b.driver.load::<Mpt>(place).with(Mpt::LENGTH, 16);
    assert_eq!(entry.get(Mpt::STATUS), MptStatus::SOFTWARE);
    b.driver.write(place, entry.with(Mpt::STATUS, MptStatus::VALID));
    b.driver.must(Opcode::SYNC_TPT, 0, []);
    assert_eq!(a.write_to(b.buffer, OWN_KEY, 16), None);
    assert_eq!(a.write_to(b.buffer, OWN_KEY, 17), DENIED);
}

fn bind(end: &mut End, segment: BindSegment) -> Option<Syndrome> {
    let segment = segment
        .with(BindSegment::REMOTE_WRITE, true)
        .with(BindSegment::LKEY, Lkey(KEY))
        .with(BindSegment::NEW_RKEY, Rkey(OWN_KEY + 1))
        .with(BindSegment::ADDRESS, end.buffer + 100);
    end.run(SendOpcode::BIND, &[&segment.0])
}

#[test]
fn a_window_of_type_1_holds_its_region_until_it_is_unbound() {
    let [mut a, mut b] = End::pair();
    b.driver.must(Opcode::SW2HW_MPT, INDEX, Mpt::ZERO.with(Mpt::KEY, INDEX).with(Mpt::PD, PD));
    assert_eq!(bind(&mut b, BindSegment::ZERO.with(BindSegment::LENGTH, 8)), None);
    assert_eq!(a.write_to(b.buffer + 100, OWN_KEY + 1, 8), None);
    assert_eq!(b.driver.command(Opcode::HW2SW_MPT, KEY_INDEX, []), Status::WINDOW_BOUND);
    assert_eq!(bind(&mut b, BindSegment::ZERO), None);
    assert_eq!(a.write_to(b.buffer + 100, OWN_KEY + 1, 8), DENIED);
    b.driver.must(Opcode::HW2SW_MPT, KEY_INDEX, []);
}

#[test]
fn a_window_of_type_2_ends_with_a_send_that_invalidates_it() {
    let [mut a, mut b] = End::pair();
    let window = Mpt::ZERO
        .with(Mpt::STATUS, MptStatus::FREE)
        .with(Mpt::KEY, INDEX)
        .with(Mpt::PD, PD)
        .with(Mpt::BOUND_TO_QP, true)
        .with(Mpt::INVALIDATE, 3);
    b.driver.must(Opcode::SW2HW_MPT, INDEX, window);
    let segment = BindSegment::ZERO.with(BindSegment::TYPE_2, true).with(BindSegment::LENGTH, 8);
    assert_eq!(bind(&mut b, segment.with(BindSegment::ZERO_BASED, true)), None);
    a.driver.write(a.buffer, b"abcd");
    assert_eq!(a.write_to(4, OWN_KEY + 1, 4), None);
    assert_eq!(b.driver.read(b.buffer + 104, 4), b"abcd");

    b.post_receive();
    let control = ControlSegment::ZERO.with(ControlSegment::OPCODE, SendOpcode::SEND_INVALIDATE);
    a.build(control.with(ControlSegment::IMMEDIATE, OWN_KEY + 1), &[]);
    a.ring(UAR, QPN);
    let arrival = b.poll().unwrap();
    assert_eq!(arrival.get(Cqe::OPCODE), CqeOpcode::SEND_INVALIDATE);
    assert_eq!(arrival.get(Cqe::IMMEDIATE), OWN_KEY + 1);
    assert_eq!(syndrome(&a.poll().unwrap()), None);
    assert_eq!(a.write_to(4, OWN_KEY + 1, 4), DENIED);
}

#[test]
fn a_fast_registration_lasts_until_it_is_invalidated() {
    use FastRegisterSegment as F;
    let mut ends = End::apart(ServiceType::RC);
    ends[1].context.set(QpContext::FAST_REGISTER, true);
    let [mut a, mut b] = End::join(ends);
    let entry = region(INDEX, 0, 0)
        .with(Mpt::STATUS, MptStatus::FREE)
        .with(Mpt::PHYSICAL, false)
        .with(Mpt::FAST_REGISTER, true)
        .with(Mpt::REMOTE_ACCESS, true)
        .with(Mpt::INVALIDATE, 3)
        .with(Mpt::MTT_COUNT, 1)
        .with(Mpt::MTT_OFFSET, b.driver.list(&[0]));
    b.driver.must(Opcode::SW2HW_MPT, INDEX, entry);
    let list = b.driver.allocate(64);
    b.driver.write(list, (b.buffer | 1).to_be_bytes());
    let request = F::ZERO
        .with(F::REMOTE_WRITE, true)
        .with(F::KEY, Rkey(OWN_KEY + 1))
        .with(F::PAGE_LIST, list)
        .with(F::PAGE_SHIFT, 12)
        .with(F::ADDRESS, 0x5010)
        .with(F::LENGTH, 4);
    assert_eq!(b.run(SendOpcode::FAST_REGISTER, &[&request.0]), None);
    a.driver.write(a.buffer, b"abcd");
    assert_eq!(a.write_to(0x5010, OWN_KEY + 1, 4), None);
    assert_eq!(b.driver.read(b.buffer + 0x10, 4), b"abcd");
    let invalidate = InvalidateSegment::ZERO.with(InvalidateSegment::KEY, Rkey(OWN_KEY + 1));
    assert_eq!(b.run(SendOpcode::LOCAL_INVALIDATE, &[&invalidate.0]), None);
    assert_eq!(a.write_to(0x5010, OWN_KEY + 1, 4), DENIED);
}
