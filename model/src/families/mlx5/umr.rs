//! The work request that changes a key (UMR): it binds windows, fills regions and invalidates both.

use alloc::vec;

use bareverbs::layout::Layout;

use super::Chip;
use super::keys::Asker;
use super::layout::{KeyContext as K, UmrSegment as U, *};
use super::qp::Qp;
use crate::families::mellanox::segments::Segments;
use crate::transport::Access;

/// Each bit of the mask, and the flag that it changes.
const FLAGS: [(bareverbs::layout::Field<U, bool>, bareverbs::layout::Field<K, bool>); 8] = [
    (U::SET_FREE, K::FREE),
    (U::SET_REMOTE_ATOMIC, K::REMOTE_ATOMIC),
    (U::SET_REMOTE_WRITE, K::REMOTE_WRITE),
    (U::SET_REMOTE_READ, K::REMOTE_READ),
    (U::SET_LOCAL_WRITE, K::LOCAL_WRITE),
    (U::SET_LOCAL_READ, K::LOCAL_READ),
    (U::SET_REMOTE_INVALIDATE, K::REMOTE_INVALIDATE),
    (U::SET_LENGTH, K::WHOLE_SPACE),
];

/// `old`, with the fields of `given` that the mask names.
fn changed(mut old: K, change: &U, given: &K) -> K {
    FLAGS
        .into_iter()
        .filter(|&(bit, _)| change.get(bit))
        .for_each(|(_, flag)| old.set(flag, given.get(flag)));
    let source = |bit| if change.get(bit) { *given } else { old };
    old.with(K::QPN, source(U::SET_QPN).get(K::QPN))
        .with(K::VARIANT, source(U::SET_VARIANT).get(K::VARIANT))
        .with(K::PD, source(U::SET_PD).get(K::PD))
        .with(K::START, source(U::SET_START).get(K::START))
        .with(K::LENGTH, source(U::SET_LENGTH).get(K::LENGTH))
        .with(K::PAGE_SHIFT, source(U::SET_PAGE_SIZE).get(K::PAGE_SHIFT))
}

impl Chip {
    /// Runs the UMR whose whole WQE is `wqe`, unless the key does not allow it.
    pub(super) fn change_key(&mut self, qp: &Qp, wqe: &[u8]) -> Option<()> {
        let mut segments = Segments::new(wqe);
        let key = segments.take::<ControlSegment>().ok()?.get(ControlSegment::IMMEDIATE);
        let (change, given): (U, K) = (segments.take().ok()?, segments.take().ok()?);
        let (keys, index) = (&mut self.objects.keys, key >> u8::BITS);
        let old = keys.table.peek(index)?.context;
        let new = changed(old, &change, &given);

        // Only a kernel's QP may name bus addresses or move a key to another domain.
        let is_kernels = qp.context.get(QpContext::FAST_REGISTER);
        let is_free = old.get(K::FREE);
        let invalidates = new.get(K::FREE)
            && !is_free
            && (change.get(U::CHECK_QPN) || !change.get(U::SET_VARIANT));
        let refusals = [
            !old.get(K::UMR),
            old.get(K::PD) != qp.asker.pd && qp.context.get(QpContext::SERVICE) != ServiceType::UMR,
            !is_kernels
                && (change.get(U::SET_PD)
                    || old.get(K::MODE) != KeyMode::KEYS && !new.get(K::FREE)),
            change.get(if is_free { U::CHECK_NOT_FREE } else { U::CHECK_FREE }),
            change.get(U::CHECK_QPN) && !is_free && old.get(K::QPN) != qp.asker.qpn,
            invalidates && old.get(K::VARIANT) != key as u8,
            change.get(U::SET_PAGE_SIZE) && self.spec.early_firmware,
        ];
        (!refusals.contains(&true)).then_some(())?;

        let mut list = vec![0; usize::from(change.get(U::LIST_UNITS)) * SEGMENT_SIZE];
        if change.get(U::INLINE) {
            // A list is counted in whole blocks, of which the last may be cut short.
            let start = ControlSegment::SIZE + U::SIZE + K::SIZE;
            list.iter_mut().zip(&wqe[start..]).for_each(|(to, from)| *to = *from);
        } else if !list.is_empty() {
            let pointer = DataSegment::read_padded(segments.take_bytes(0, DataSegment::SIZE).ok()?);
            let (place, bytes) = (
                (pointer.get(DataSegment::LKEY).0, pointer.get(DataSegment::ADDRESS)),
                pointer.get(DataSegment::BYTE_COUNT),
            );
            let given = list.len().min(bytes as usize);
            keys.read(&mut self.function, qp.asker, place, Access::LocalRead, &mut list[..given])
                .ok()?;
        }
        let offset =
            u64::from(change.get(U::HIGH_OFFSET)) << u16::BITS | u64::from(change.get(U::OFFSET));
        let first = if change.get(U::HAS_OFFSET) { usize::try_from(2 * offset).ok()? } else { 0 };
        keys.load(index, first, list.as_chunks().0)?;
        keys.table.get(index).map(|key| key.context = new)
    }

    /// Frees a key for a peer's send. One that is free already may be invalidated again.
    pub(super) fn invalidate_for_peer(&mut self, asker: Asker, key: u32) -> Option<()> {
        let found = self.objects.keys.table.get(key >> u8::BITS)?;
        let is_free = found.context.get(K::FREE) && found.context.get(K::PD) == asker.pd;
        let is_allowed =
            found.context.get(K::REMOTE_INVALIDATE) && (is_free || found.serves(key, asker));
        is_allowed.then(|| found.context.set(K::FREE, true))
    }
}
