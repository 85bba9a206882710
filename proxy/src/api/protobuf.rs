//! Reads, drops and adds fields in protobuf's wire format, without a schema.

pub struct WireField<'a> {
    pub number: u64,
    /// The value of a length-delimited field, such as a string or a message. Empty for other fields.
    pub content: &'a [u8],
    /// The field's original bytes, including its tag.
    pub raw: &'a [u8],
}

/// Splits a message into its fields. Returns `None` if it is malformed.
pub fn fields(mut message: &[u8]) -> Option<Vec<WireField<'_>>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let mut rest = message;
        let tag = varint(&mut rest)?;
        let length = match tag & 7 {
            0 => varint(&mut rest).map(|_| 0)?,
            1 => 8,
            2 => varint(&mut rest)?.try_into().ok()?,
            5 => 4,
            _ => return None,
        };
        let content = rest.split_off(..length)?;
        let raw = message.split_off(..message.len() - rest.len())?;
        fields.push(WireField { number: tag >> 3, content: if tag & 7 == 2 { content } else { &[] }, raw });
    }
    Some(fields)
}

/// Returns the value of every field with this number. Of a repeated string a parser takes the last, and
/// repeated messages it merges.
pub fn all(message: &[u8], number: u64) -> Option<Vec<&[u8]>> {
    Some(
        fields(message)?
            .into_iter()
            .filter(|field| field.number == number)
            .map(|field| field.content)
            .collect(),
    )
}

/// Encodes a string or a message as field `number`.
pub fn field(number: u64, content: &[u8]) -> Vec<u8> {
    [&varints([number << 3 | 2, content.len() as u64]), content].concat()
}

/// Encodes an integer or a boolean as field `number`.
pub fn integer_field(number: u64, value: i64) -> Vec<u8> {
    varints([number << 3, value as u64])
}

pub fn double_field(number: u64, value: f64) -> Vec<u8> {
    [&varints([number << 3 | 1]), &value.to_le_bytes()[..]].concat()
}

fn varints(values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut out = Vec::new();
    for mut value in values {
        while value >= 0x80 {
            out.push(value as u8 | 0x80);
            value >>= 7;
        }
        out.push(value as u8);
    }
    out
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let digits = bytes.split_off(..=bytes.iter().take(10).position(|byte| *byte < 0x80)?)?;
    Some(digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn fields_are_read_as_written_and_any_bytes_are_safe(number in 1..1_u64 << 29, content in prop::collection::vec(any::<u8>(), 0..300)) {
            let message = [&[8, 0x96, 1][..], &field(number + 1, &content)].concat();
            prop_assert_eq!(all(&message, number + 1), Some(vec![&content[..]]));
            prop_assert!(fields(&message[..message.len() - 1]).is_none());
            if let Some(read) = fields(&content) {
                prop_assert_eq!(read.iter().flat_map(|field| field.raw).copied().collect::<Vec<_>>(), content);
            }
        }
    }
}
