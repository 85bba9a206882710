//! Parses an object of any depth, for callers that need only its upper levels.

use serde_json::{Value, value::RawValue};

use super::{Fields, Malformed};

/// The levels that are always kept. No field that the proxy looks up is deeper.
const KEPT_LEVELS: usize = 8;

/// Parses like `serde_json::from_slice`, but replaces a branch that exceeds serde's recursion limit with
/// null. Anyone who may write an object can put such a branch in its `managedFields`, and that must not make
/// it unreadable.
pub fn pruned(raw: &[u8]) -> Result<Value, Malformed> {
    prune(serde_json::from_slice::<&RawValue>(raw)?.get(), KEPT_LEVELS)
}

fn prune(raw: &str, levels: usize) -> Result<Value, Malformed> {
    if let Ok(value) = serde_json::from_str(raw) {
        return Ok(value);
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
