//! String functions that the `cel` crate evaluates differently from Kubernetes, or without a bound on
//! time or memory. Positions count characters, not bytes.

use cel::common::{types::CelList, value::Val};

use super::{
    limits,
    value::{self, Boxed, VALUE_BYTES, Variant},
};

/// The first position of `needle` from `start` on, or -1.
pub fn index_of(text: &str, needle: &str, start: i64) -> Result<i64, String> {
    let start = byte_offset(text, start)?;
    Ok(position(text, text[start..].find(needle).map(|at| start + at)))
}

/// The last position of `needle` up to `last`, or -1. Kubernetes finds nothing if `last` is beyond the text.
pub fn last_index_of(text: &str, needle: &str, last: i64) -> Result<i64, String> {
    let last = byte_offset(text, last)?;
    if last == text.len() && !needle.is_empty() {
        return Ok(-1);
    }
    Ok(position(text, text[..text.floor_char_boundary(last + needle.len())].rfind(needle)))
}

/// Converts a byte offset to a position.
pub fn position(text: &str, offset: Option<usize>) -> i64 {
    offset.map_or(-1, |offset| text[..offset].chars().count() as i64)
}

fn byte_offset(text: &str, position: i64) -> Result<usize, String> {
    let position = usize::try_from(position).map_err(|_| format!("index out of range: {position}"))?;
    Ok(text.char_indices().nth(position).map_or(text.len(), |(offset, _)| offset))
}

/// A negative `limit` replaces every occurrence.
pub fn replace(text: &str, old: &str, new: &str, limit: i64) -> Result<String, String> {
    let count = text.matches(old).take(limit.try_into().unwrap_or(usize::MAX)).count();
    limits::charge(count.saturating_mul(new.len()).saturating_add(text.len()))?;
    Ok(text.replacen(old, new, count))
}

/// Returns at most `limit` parts, or all if it is negative. An empty separator splits into characters.
pub fn split(text: &str, separator: &str, limit: i64) -> Result<Boxed, String> {
    let count = if separator.is_empty() { text.chars().count() } else { text.split(separator).count() };
    let count = count.min(limit.try_into().unwrap_or(usize::MAX));
    limits::charge(count.saturating_mul(VALUE_BYTES).saturating_add(text.len()))?;
    // Rust also finds the empty separator before the first character.
    let skipped = usize::from(separator.is_empty());
    let parts =
        text.splitn(count + skipped, separator).skip(skipped).map(|part| value::text(part.to_owned()));
    Ok(Box::new(CelList::from(parts.collect::<Vec<_>>())))
}

pub fn join(items: &[Box<dyn Val + '_>], separator: &str) -> Result<String, String> {
    let mut parts = Vec::new();
    for item in items {
        let Variant::Text(part) = Variant::of(item.as_ref()) else {
            return Err(format!("cannot join a {}", item.get_type().name()));
        };
        limits::charge(part.len() + separator.len())?;
        parts.push(part);
    }
    Ok(parts.join(separator))
}
