//! Moves a packet's share of a message between its payload and a list of ranges.

use core::ops::Range;

use super::{Access, Host, MemoryFault, SendWqe, Sge};

/// Visits the pieces of `sges` that hold `length` bytes from `offset` on: key, address, and place among those bytes.
#[inline]
fn each_piece(
    sges: &[Sge],
    mut offset: usize,
    length: usize,
    mut visit: impl FnMut(u32, u64, Range<usize>) -> Result<(), MemoryFault>,
) -> Result<(), MemoryFault> {
    let mut done = 0;
    for sge in sges {
        let size = (sge.length as usize).saturating_sub(offset).min(length - done);
        if size > 0 {
            visit(
                sge.key,
                sge.address.checked_add(offset as u64).ok_or(MemoryFault)?,
                done..done + size,
            )?;
            done += size;
        }
        offset = offset.saturating_sub(sge.length as usize);
    }
    if done == length { Ok(()) } else { Err(MemoryFault) }
}

pub(super) fn gather<H: Host>(
    host: &mut H,
    qp: &mut H::Qp,
    wqe: &SendWqe,
    offset: u32,
    into: &mut [u8],
) -> Result<(), MemoryFault> {
    let inline = wqe.inline.get(offset as usize..).unwrap_or_default();
    let (head, rest) = into.split_at_mut(inline.len().min(into.len()));
    head.copy_from_slice(&inline[..head.len()]);
    each_piece(
        &wqe.sges,
        (offset as usize).saturating_sub(wqe.inline.len()),
        rest.len(),
        |key, address, place| host.read(qp, key, address, Access::LocalRead, &mut rest[place]),
    )
}

pub(super) fn scatter<H: Host>(
    host: &mut H,
    qp: &mut H::Qp,
    sges: &[Sge],
    offset: u32,
    from: &[u8],
) -> Result<(), MemoryFault> {
    each_piece(sges, offset as usize, from.len(), |key, address, place| {
        host.write(qp, key, address, Access::LocalWrite, &from[place])
    })
}
