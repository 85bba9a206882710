//! Evaluates `a.b`, `a.?b`, `a[b]`, `a[?b]` and `has(a.b)`.
//!
//! Unlike the `cel` crate, Kubernetes finds a field of null or of a scalar absent, so that
//! `has(oldObject.spec)` is false in a create, and it reports a field of a list as an error.

use cel::{
    ExecutionError,
    common::{
        types::{CelBool, CelOptional},
        value::{CowVal, Val},
    },
};

use super::value::{Custom, Variant};

/// The kinds of step in a chain of selections.
pub const REQUIRED: char = '.';
pub const OPTIONAL: char = '?';
/// The last step inside `has()`.
pub const TEST: char = 'h';

/// Follows `keys` from `root`. `steps` has the kind of each. One call takes a whole chain, because an
/// optional owns its value: step by step, `object.?spec.?cores` would copy all of `spec`.
pub fn follow<'a, 'v>(
    root: &'a (dyn Val + 'v),
    steps: &str,
    keys: &[CowVal<'_, '_>],
) -> Result<CowVal<'a, 'v>, ExecutionError> {
    let (mut current, mut is_optional) = (Some(root), false);
    for (step, key) in steps.chars().zip(keys) {
        if let Some(optional) = current.and_then(|value| value.downcast_ref::<CelOptional>()) {
            (current, is_optional) = (optional.option(), true);
        }
        is_optional |= step != REQUIRED;
        let Some(container) = current else { break };
        current = match get(container, key.as_ref()) {
            Err(ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_)) if is_optional => None,
            Err(error) => return Err(error),
            // The failure of a variable is an error even in `has(variables.x)`.
            Ok(found) => Some(found.map_err(Clone::clone)?),
        };
    }
    Ok(match current {
        _ if steps.ends_with(TEST) => CowVal::owned(CelBool::from(current.is_some())),
        Some(value) if is_optional => CowVal::owned(CelOptional::of(value.clone_as_boxed())),
        Some(value) => CowVal::Borrowed(value),
        None => CowVal::owned(CelOptional::none()),
    })
}

/// The inner error is that of a variable which failed.
fn get<'a, 'v>(
    container: &'a (dyn Val + 'v),
    key: &dyn Val,
) -> Result<Result<&'a (dyn Val + 'v), &'a ExecutionError>, ExecutionError> {
    if let Some(indexer) = container.as_indexer()
        && let CowVal::Borrowed(value) = indexer.get(key)?
    {
        return Ok(Ok(value));
    }
    match (container.downcast_ref::<Custom>(), Variant::of(key)) {
        (Some(Custom::Variables(variables)), Variant::Text(name)) => {
            match variables.get(name).map(|it| &**it) {
                Some(Ok(value)) => Ok(Ok(value.as_ref())),
                Some(Err(error)) => Ok(Err(error)),
                None => Err(ExecutionError::no_such_key(name)),
            }
        }
        (_, Variant::Text(name)) => Err(ExecutionError::no_such_key(name)),
        (_, Variant::Int(_) | Variant::Uint(_) | Variant::Double(_) | Variant::Bool(_)) => {
            Err(ExecutionError::no_such_key(&format!("{key:?}")))
        }
        _ => Err(ExecutionError::function_error("[]", format!("a {} is no key", key.get_type().name()))),
    }
}
