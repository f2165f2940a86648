//! DMA memory in a machine whose heap has two parts: less than 64 MiB under 4 GiB, and more above.

use std::alloc::Layout;
use std::time::Duration;

use bareverbs::hal::{BusAddr, DmaAlloc, DmaError, Platform};
use bareverbs::{Access, Error};
use bareverbs_hermit::{Card, cards, open};

use crate::Outcome;

const MIB: usize = 1 << 20;
const LOW: BusAddr = BusAddr(u32::MAX as u64);

/// Where a block would be.
fn probe(dma: &dyn DmaAlloc, bytes: usize, limit: BusAddr) -> Result<BusAddr, DmaError> {
    let block = dma.alloc(Layout::from_size_align(bytes, 4096).expect("a valid size"), limit)?;
    let bus = block.bus();
    // SAFETY: no card has heard of it.
    unsafe { dma.free(block) };
    Ok(bus)
}

/// Takes from the heap until it has no whole page left under 4 GiB.
pub fn fill_low_heap(card: &Card) -> Outcome<Vec<Vec<u8>>> {
    let function = card.claim()?;
    let mut ballast = Vec::with_capacity(4096);
    for bytes in [MIB, 4096] {
        while probe(function.dma(), bytes, BusAddr::MAX)? <= LOW {
            ballast.push(Vec::with_capacity(bytes));
        }
    }
    Ok(ballast)
}

/// Takes all of the heap but for pieces under 64 KiB.
fn fill_heap() -> Vec<Vec<u8>> {
    let mut ballast = Vec::with_capacity(4096);
    for bytes in [MIB, 64 << 10] {
        ballast.extend(std::iter::from_fn(|| {
            let mut piece = Vec::new();
            piece.try_reserve_exact(bytes).ok().map(|()| piece)
        }));
    }
    ballast
}

/// Needs one mlx4 card.
pub fn run() -> Outcome {
    let function = cards()?[0].claim()?;
    let dma = function.dma();
    assert!(probe(dma, MIB, LOW)? <= LOW);
    // The heap's first offer for this spans the break.
    assert!(probe(dma, 64 * MIB, BusAddr::MAX)? > LOW);
    assert_eq!(probe(dma, 64 * MIB, LOW), Err(DmaError::AboveLimit));

    let start = function.clock().now();
    function.clock().pause(Duration::from_millis(20));
    assert!(function.clock().now() - start >= Duration::from_millis(20));
    drop(function);

    let ballast = fill_heap();
    let starved = open().map(drop);
    drop(ballast);
    let is_dma = matches!(starved, Err(bareverbs_hermit::Error::Verbs(Error::Dma { .. })));
    assert!(is_dma, "with a full heap: {starved:?}");

    // The failure has left the card free. The heap has room for this, but not in one piece.
    let device = open()?;
    let mut sizes = (1..192).rev().map(|size| size * MIB);
    let bytes = sizes.find(|&bytes| Vec::<u8>::new().try_reserve_exact(bytes + MIB).is_ok());
    let bytes = bytes.ok_or("the heap is full")?;
    let error = device.create_pd()?.expose(bytes, Access::REMOTE_READ).expect_err("a break");
    assert_eq!(error, Error::dma(bytes, DmaError::Exhausted));
    println!("summary: {error}");
    Ok(())
}
