//! Reads an object of which only the shallow fields matter.

use serde_json::{Value, value::RawValue};

use super::{Fields, Malformed};

/// Deeper than any field that the proxy looks up.
const KEPT_LEVELS: usize = 8;

/// Like `serde_json::from_slice`, with null for a branch that nests too deeply for that.
/// Whoever may write an object can put such a branch in its `managedFields`.
pub fn pruned(raw: &[u8]) -> Result<Value, Malformed> {
    prune(serde_json::from_slice::<&RawValue>(raw)?.get(), KEPT_LEVELS)
}

fn prune(raw: &str, levels: usize) -> Result<Value, Malformed> {
    if let Ok(whole) = serde_json::from_str(raw) {
        return Ok(whole);
    }
    match (levels.checked_sub(1), raw.as_bytes().first()) {
        (Some(levels), Some(b'{')) => {
            Fields::parse(raw)?.iter().map(|(key, value)| Ok((key, prune(value, levels)?))).collect()
        }
        (Some(levels), Some(b'[')) => {
            let items: Vec<&RawValue> = serde_json::from_str(raw)?;
            items.into_iter().map(|item| prune(item.get(), levels)).collect()
        }
        _ => Ok(Value::Null),
    }
}
