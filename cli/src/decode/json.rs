//! Decoded parts as JSON.

use bareverbs::decode::{self, Decoded, Field, Part};
use serde::Serializer;
use serde_json::{Value, json};

/// Writes one part at a time, since a ring may have many.
pub fn parts<S: Serializer>(decoded: &Decoded<'_>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(decoded.parts().map(|it| part(&it)))
}

pub fn part(part: &Part<'_>) -> Value {
    let unknown =
        part.unknown_bits().map(|(offset, bits)| json!({ "offset": offset, "bits": bits }));
    json!({
        "name": part.name(),
        "offset": part.offset(),
        "bytes": decode::Value::Bytes(part.bytes()).to_string(),
        "fields": fields(part),
        "unknown_bits": unknown.collect::<Value>(),
    })
}

fn fields(part: &Part<'_>) -> Value {
    part.fields().map(|it| (it.name(), field(&it))).collect()
}

fn field(field: &Field<'_>) -> Value {
    let (mut object, mask) =
        (json!({ "offset": field.offset(), "size": field.size() }), field.mask());
    if let Some(high) = mask.checked_ilog2() {
        object["bits"] = json!([high, mask.trailing_zeros()]);
    }
    match field.value() {
        decode::Value::Layout(nested) => object["fields"] = fields(&nested),
        decode::Value::Flag(set) => object["value"] = set.into(),
        // Many readers round a number that has more than 53 bits.
        decode::Value::Number(number) if mask.count_ones() > u32::BITS => {
            object["value"] = format!("{number:#x}").into();
        }
        decode::Value::Number(number) => object["value"] = number.into(),
        decode::Value::Code(number, name) => {
            (object["value"], object["name"]) = (number.into(), name.into());
        }
        other => object["value"] = other.to_string().into(),
    }
    object
}
