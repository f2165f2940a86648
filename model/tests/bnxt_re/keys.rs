//! Windows and fast registration, which Linux's own tools do not reach.

use bareverbs::bnxt_re::layout::*;
use bareverbs::{Lkey, Rkey};

use crate::driver::*;
use crate::rings::*;

pub fn allocate(end: &mut End, kind: KeyKind) -> u32 {
    let key = AllocateKey::ZERO.with(AllocateKey::KIND, kind).with(AllocateKey::PD, PD);
    end.driver.must(Opcode::ALLOCATE_MRW, key.with(AllocateKey::DRIVER_OWNS_TAG, true))
}

/// Shows the first 64 bytes of the buffer through `window`.
pub fn bind(end: &End, window: u32) -> BindWqe {
    (BindWqe::ZERO.with(BindWqe::CONTROL, control(WqeOpcode::BIND)))
        .with(BindWqe::ACCESS, RegionAccess::ZERO.with(RegionAccess::REMOTE_WRITE, true))
        .with(BindWqe::REGION, Lkey(end.key))
        .with(BindWqe::KEY, Rkey(window))
        .with(BindWqe::START, end.buffer)
        .with(BindWqe::LENGTH, 64)
}

/// Shows the buffer's two pages through `key`, in the opposite order and from address zero.
pub fn register(end: &mut End, key: u32) -> FastRegisterWqe {
    use FastRegisterWqe as F;
    let list = end.driver.allocate(PAGE);
    let entries = [end.buffer + PAGE as u64, end.buffer].map(|page| (page | 1).to_le_bytes());
    end.driver.write(list, entries.as_flattened());
    (F::ZERO.with(F::CONTROL, control(WqeOpcode::FAST_REGISTER)).with(F::ACCESS, all_access()))
        .with(F::KEY, key)
        .with(F::LEVELS, 1)
        .with(F::ADDRESS, list)
        .with(F::LENGTH, BUFFER as u64)
}

pub fn invalidate(key: u32) -> InvalidateWqe {
    let header = InvalidateWqe::ZERO.with(InvalidateWqe::KEY, key);
    header.with(InvalidateWqe::CONTROL, control(WqeOpcode::LOCAL_INVALIDATE))
}

#[test]
fn a_window_shows_only_its_own_range_and_holds_its_region() {
    let [mut a, mut b] = End::pair(RC);
    let window = allocate(&mut b, KeyKind::WINDOW_1) ^ 0x55;
    assert_eq!(b.run(bind(&b, window), 0), SendStatus::OK);
    assert_eq!(b.driver.status(Opcode::DEREGISTER_MR, id(b.key)), CommandStatus::FAILED);
    assert_eq!(a.write_to((b.buffer, window), 64), SendStatus::OK);
    assert_eq!(a.write_to((b.buffer, window), 65), SendStatus::REMOTE_ACCESS);
}

#[test]
fn a_fast_region_follows_its_list_until_it_is_invalidated() {
    let [mut a, mut b] = End::pair(RC);
    let key = allocate(&mut b, KeyKind::PHYSICAL_REGION) ^ 0x55;
    let registration = register(&mut b, key);
    assert_eq!(b.run(registration, 0), SendStatus::OK);
    a.driver.write(a.buffer, [1, 2]);
    assert_eq!(a.write_to((PAGE as u64 - 1, key), 2), SendStatus::OK);
    let bytes = b.driver.read(b.buffer, BUFFER);
    assert_eq!([bytes[BUFFER - 1], bytes[0]], [1, 2]);
    assert_eq!(b.run(invalidate(key), 0), SendStatus::OK);
    assert_eq!(a.write_to((0, key), 2), SendStatus::REMOTE_ACCESS);
}

#[test]
fn a_freed_key_does_not_name_the_region_that_takes_its_place() {
    let [mut a, _] = End::apart(RC);
    a.driver.must(Opcode::DEALLOCATE_KEY, DeallocateKey::ZERO.with(DeallocateKey::KEY, a.key));
    let next = allocate(&mut a, KeyKind::REGION);
    assert!(next != a.key && next >> 8 == a.key >> 8);
}
