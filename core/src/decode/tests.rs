use std::string::{String, ToString};
use std::vec::Vec;
use std::{fs, vec};

use super::*;

/// Bytes from a fixed seed. Small values are common, so that sizes and opcodes often make sense.
fn noise(seed: &mut u64, size: usize) -> Vec<u8> {
    let mut next = || {
        *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (*seed >> 56) as u8 >> (*seed >> 40 & 7)
    };
    (0..size).map(|_| next()).collect()
}

/// Copies the bits that `part`'s fields show back to where they came from.
fn rebuild(part: Part<'_>, order: ByteOrder, into: &mut [u8]) {
    for field in part.fields() {
        let (to, shift) =
            (&mut into[field.offset()..][..field.size()], field.mask().trailing_zeros());
        let mut bytes = match field.value() {
            Value::Flag(set) => (u64::from(set) << shift).to_le_bytes().to_vec(),
            Value::Number(number) | Value::Code(number, _) => {
                (number << shift).to_le_bytes().to_vec()
            }
            Value::Bytes(bytes) => bytes.to_vec(),
            Value::Gid(gid) => gid.0.to_vec(),
            Value::Layout(nested) => {
                rebuild(nested, order, into);
                continue;
            }
        };
        bytes.truncate(to.len());
        if order == ByteOrder::Big && field.mask() != 0 {
            bytes.reverse();
        }
        to.iter_mut().zip(bytes).for_each(|(to, from)| *to |= from);
    }
}

#[test]
fn every_bit_of_any_input_is_shown() {
    let mut seed = 1;
    for decoder in Decoder::all() {
        let rounds = if decoder.description().is_some() { 12 } else { 1 };
        let mut accepted = 0;
        for size in [7, 16, 48, 64, 192, 576].repeat(rounds) {
            let mut bytes = noise(&mut seed, size);
            // Counts of 32 bits are seldom small enough by chance.
            if accepted == 0 {
                bytes[size / 64..].fill(0);
            }
            let Ok(decoded) = decoder.decode(&bytes) else { continue };
            let (mut rebuilt, mut end) = (vec![0; size], 0);
            for part in decoded.parts() {
                assert_eq!(part.offset(), end, "{decoder:?}");
                end += part.bytes().len();
                if part.fields().next().is_none() {
                    rebuilt[part.offset()..end].copy_from_slice(part.bytes());
                }
                rebuild(part, decoder.order(), &mut rebuilt);
                for (offset, bits) in part.unknown_bits() {
                    assert_eq!(rebuilt[offset] & bits, 0, "{decoder:?}");
                    rebuilt[offset] |= bits;
                }
            }
            assert_eq!((rebuilt, end), (bytes, size), "{decoder:?}");
            accepted += 1;
        }
        assert_ne!(accepted, 0, "{decoder:?}");
    }
}

#[test]
fn every_declared_layout_has_a_decoder() {
    for catalog in CATALOGS {
        let folders = match catalog.family {
            Family::Mlx4 => &["mlx4", "mellanox"][..],
            Family::Mthca => &["mthca", "mellanox"],
            Family::BnxtRe => &["bnxt_re"],
            Family::Rxe => continue,
        };
        let files =
            folders.iter().flat_map(|it| fs::read_dir(["src/", it, "/layout"].concat()).unwrap());
        let source: String =
            files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect();
        let declared =
            source.lines().filter_map(|it| it.trim().strip_prefix("pub struct ")?.split_once('['));
        let names: Vec<_> = declared.map(|(name, _)| name).collect();
        assert!(names.len() > 20);
        for name in names {
            assert!(Decoder::new(catalog.family, name).is_ok(), "{} {name}", catalog.family);
        }
    }
}

/// One line for each part of the bytes that `hex` has in their order.
#[cfg(feature = "alloc")]
fn lines(family: Family, name: &str, hex: &str) -> Result<Vec<String>, Error> {
    let dump = Dump::read_as(hex, ByteOrder::Big).unwrap();
    let decoded = Decoder::new(family, name)?.decode(dump.bytes())?;
    Ok(decoded.parts().map(|part| part.to_string()).collect())
}

#[cfg(all(feature = "alloc", feature = "mlx4"))]
#[test]
fn an_mlx4_request_is_walked_as_far_as_its_size() {
    let write = "80000008 00000004 0000000c 00000000  00000000 00001000 00000207 00000001 \
                 80000002 68690000 00000000 00000000  00000040 00000105 00000000 00002000 ffffffff";
    assert_eq!(
        lines(Family::Mlx4, "WQE", write).unwrap(),
        [
            "ControlSegment OWNER OPCODE=WRITE SIZE_UNITS=4 COMPLETION=3",
            "RemoteSegment ADDRESS=0x1000 RKEY=0x207 byte[0x1f]=0x01",
            "InlineSegment INLINE LENGTH=2",
            "inline data 6869",
            "padding 00000000000000000000",
            "DataSegment BYTE_COUNT=0x40 LKEY=0x105 ADDRESS=0x2000",
            "the rest ffffffff",
        ]
    );
    assert_eq!(
        lines(Family::Mlx4, "wqe", &write[..71 + 1]).unwrap_err().to_string(),
        "the input has 32 bytes, but a request with that SIZE_UNITS needs 64"
    );
    assert_eq!(
        lines(Family::Mlx4, "wqe", "0000001f 00000001 00000000 00000000").unwrap(),
        ["ControlSegment OPCODE=0x1f SIZE_UNITS=1"]
    );
}

#[cfg(all(feature = "alloc", feature = "mthca"))]
#[test]
fn an_mthca_entry_shows_the_fields_of_its_kind() {
    let entries = "00000404 00000000 00000000 00000000 02b20001 00000000 00000a43 ff000000 \
                   00000404 00000000 00000405 00000002 cafef00d 00000010 00000040 05000000";
    assert_eq!(
        lines(Family::Mthca, "cqe", entries).unwrap(),
        [
            "Cqe QPN=0x404 SYNDROME=LOCAL_QP_OPERATION VENDOR_SYNDROME=0xb2 DOORBELLS=1 \
             WQE_OFFSET=0xa43 OPCODE=SEND_ERROR",
            "Cqe QPN=0x404 SOURCE_QPN=0x405 SLID=2 IMMEDIATE=0xcafef00d BYTE_COUNT=0x10 \
             WQE_OFFSET=0x40 LAST_PACKET=SEND_ONLY_IMMEDIATE",
        ]
    );
    assert_eq!(
        lines(Family::Mthca, "cqe", &entries[..80]),
        Err(Error::PartialEntry { bytes: 36, size: 32 })
    );
    assert!(matches!(lines(Family::Mthca, "wqe", entries), Err(Error::Ambiguous(_))));
}

#[cfg(all(feature = "alloc", feature = "bnxt_re"))]
#[test]
fn a_bnxt_re_request_has_the_header_of_its_opcode() {
    let read = "06010300 00000000 10000000 00000000 00100000 00000000 07020000 00000000 \
                00200000 00000000 05010000 10000000";
    assert_eq!(
        lines(Family::BnxtRe, "wqe", read).unwrap(),
        [
            "RdmaWqe CONTROL={ OPCODE=READ SIGNALED SIZE_SLOTS=3 } LENGTH=0x10 \
             REMOTE_ADDRESS=0x1000 RKEY=0x207",
            "Sge ADDRESS=0x2000 LKEY=0x105 LENGTH=0x10",
        ]
    );
}

#[test]
fn a_refusal_names_its_cause() {
    let decoder = Decoder::all().next().unwrap();
    assert_eq!(decoder.decode(&[]).unwrap_err(), Error::Empty);
    assert!(matches!(decoder.decode(&vec![0; MAX_BYTES + 1]), Err(Error::TooLong { .. })));
    assert!(Decoder::new(decoder.family(), "nothing").unwrap_err().to_string().contains(" cqe, "));
    assert_eq!(
        (" BNXT-re".parse(), "mlx5".parse::<Family>()),
        (Ok(Family::BnxtRe), Err(Error::UnknownFamily))
    );
}
