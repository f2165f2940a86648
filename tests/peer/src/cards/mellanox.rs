//! What the stand-ins for both Mellanox families share.

use bareverbs::mlx4::layout::{DataSegment, END_OF_LIST, Syndrome};

use super::view;

/// A scatter list, up to and with the entry that ends it.
pub fn scatter_list(bytes: &[u8]) -> Vec<u8> {
    let ends = |entry: &[u8]| view::<DataSegment>(entry).get(DataSegment::LKEY) == END_OF_LIST;
    let len = bytes
        .chunks(DataSegment::SIZE)
        .position(ends)
        .map_or(bytes.len(), |last| (last + 1) * DataSegment::SIZE);
    bytes[..len].into()
}

/// Each syndrome that verbs define, or one that they do not.
pub fn syndrome(choice: u32) -> Syndrome {
    const SYNDROMES: [u8; 14] =
        [1, 2, 4, 5, 6, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x7f];
    Syndrome(SYNDROMES[choice as usize % SYNDROMES.len()])
}
