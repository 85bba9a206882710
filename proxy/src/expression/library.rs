//! The interpreter's environment, and the functions that vwproxy evaluates in place of the `cel` crate.

use std::sync::{Arc, LazyLock};

use cel::{
    Env, ExecutionError,
    common::{
        types::{CelList, DYN_TYPE},
        value::{CowVal, Val},
    },
    extensions,
};

use super::{
    duration, fields, format, limits, number, pattern,
    quantity::{ParseError, Quantity},
    strings,
    timestamp::{self, Timestamp},
    value::{self, Boxed, Custom, Variant, boolean, double, int, text},
};

/// The one function that vwproxy declares. Its arguments are an operation's name, the receiver if there is
/// one, and the operation's arguments. No expression can spell a name that starts with `@`.
pub const CALL: &str = "@call";
pub const MAX_ARGUMENTS: usize = 12;

/// Gives true, or fails if a limit is exceeded.
pub const CHECK_LIMITS: &str = "@check_limits";
/// Counts its argument against the memory limit, and gives it back.
pub const CHARGE: &str = "@charge";
/// Takes a value, the steps and the keys of `fields::follow`.
pub const FOLLOW: &str = "@follow";

/// The functions and operators that `rewrite` sends here, besides the methods whose names start with `get`.
pub const OPERATIONS: &str = "_+_ _-_ -_ _==_ @in bool double int string uint duration timestamp \
    format indexOf join lastIndexOf matches replace reverse split \
    quantity isQuantity add sub compareTo isGreaterThan isLessThan isInteger asInteger asApproximateFloat";

pub static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    env.set_error_on_duplicate_map_keys(false);
    for extension in [extensions::strings, extensions::lists, extensions::math, extensions::encoders] {
        env.add_extension(extension).expect("the extensions do not clash");
    }
    for count in 1..=MAX_ARGUMENTS {
        let types = (0..count).map(|_| DYN_TYPE).collect();
        env.add_overload(CALL, &count.to_string(), types, call).expect("each count is declared once");
    }
    Arc::new(env)
});

/// An error of vwproxy's own, which `Activation` shows without a prefix.
pub fn error(message: String) -> ExecutionError {
    ExecutionError::InternalError(message)
}

fn call<'b, 'v>(mut args: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    limits::check().map_err(error)?;
    let name = args.remove(0);
    let name = if let Variant::Text(name) = Variant::of(name.as_ref()) { name } else { "" };
    let views: Vec<Variant> = args.iter().map(|arg| Variant::of(arg.as_ref())).collect();
    let charge = || limits::charge(args.iter().map(|arg| value::size(arg.as_ref())).sum()).map_err(error);
    let unknown = || {
        ExecutionError::no_such_overload(
            name,
            args.iter().map(|arg| arg.get_type().name().to_owned()).collect(),
        )
    };
    if let Some(result) = evaluate(name, &views).map_err(error)? {
        return Ok(CowVal::Owned(result));
    }
    // What remains passes values through, or falls back on the crate's own operations.
    let result: Box<dyn Val + 'v> = match (name, &args[..], &views[..]) {
        (CHARGE, [_], _) => return charge().map(|()| args.remove(0)),
        (FOLLOW, [root, _, keys @ ..], [_, Variant::Text(steps), ..]) => match root {
            CowVal::Borrowed(root) => return fields::follow(*root, steps, keys),
            CowVal::Owned(root) => fields::follow(root.as_ref(), steps, keys)?.into_owned(),
        },
        ("_+_", _, [Variant::List(_), Variant::Map(_)]) => return Err(unknown()),
        ("_+_", [left, right], _) => {
            if matches!(views[0], Variant::Text(_) | Variant::Bytes(_) | Variant::List(_)) {
                charge()?;
            }
            left.as_adder().ok_or_else(unknown)?.add(right.as_ref())?.into_owned()
        }
        ("_-_", [left, right], _) => {
            left.as_subtractor().ok_or_else(unknown)?.sub(right.as_ref())?.into_owned()
        }
        ("-_", [operand], _) => operand.as_negator().ok_or_else(unknown)?.negate()?,
        ("_==_", _, [Variant::Quantity(_), other])
            if !matches!(other, Variant::Quantity(_) | Variant::Null) =>
        {
            return Err(unknown());
        }
        ("_==_", [left, right], _) => boolean(left == right),
        // A value that cannot be a key, such as null, is in no map.
        ("@in", [item, container], _) => {
            boolean(container.as_container().ok_or_else(unknown)?.contains(item.as_ref()) == Ok(true))
        }
        ("indexOf" | "lastIndexOf", [_, wanted], [Variant::List(items), _]) => {
            let mut found = (0..).zip(*items).filter(|(_, item)| item.equals(wanted.as_ref()));
            int(if name == "indexOf" { found.next() } else { found.last() }.map_or(-1, |(index, _)| index))
        }
        // The crate would also reverse a string, which Kubernetes does not.
        ("reverse", [list], _) => {
            let items = list.downcast_ref::<CelList>().ok_or_else(unknown)?.inner();
            Box::new(CelList::from(items.iter().rev().cloned().collect::<Vec<_>>()))
        }
        _ => return ENV.find_overload(name, &args).ok_or_else(unknown)?(args),
    };
    Ok(CowVal::Owned(result))
}

/// Evaluates an operation that builds a new value. Returns `None` if none has this name and these types.
fn evaluate(name: &str, args: &[Variant<'_>]) -> Result<Option<Boxed>, String> {
    use Variant::{Duration, Int, List, Text};
    let unreadable = |text: &str| format!("{name}() cannot read {text:.100}");
    let duration = |nanos: Option<i64>| custom(nanos.map(Custom::Duration), "the duration is out of range");
    let instant = |at: Option<Timestamp>| custom(at.map(Custom::Timestamp), "the timestamp is out of range");
    let quantity = |quantity: Quantity| -> Boxed { Box::new(Custom::Quantity(quantity)) };
    Ok(Some(match (name, args) {
        (CHECK_LIMITS, []) => boolean(true),

        ("bool", [Text(letter @ ("T" | "F"))]) => boolean(*letter == "T"),
        ("double", [Text(it)]) => double(number::parse(it).ok_or_else(|| unreadable(it))?),
        ("uint", [Text(it)]) if it.starts_with('+') => return Err(unreadable(it)),
        ("string", [value]) => return Ok(format::to_text(*value).map(text)),

        ("format", [Text(template), List(items)]) => text(format::format(template, items)?),
        ("indexOf", [Text(it), Text(needle)]) => int(strings::index_of(it, needle, 0)?),
        ("indexOf", [Text(it), Text(needle), Int(start)]) => int(strings::index_of(it, needle, *start)?),
        ("lastIndexOf", [Text(it), Text(needle)]) => int(strings::position(it, it.rfind(needle))),
        ("lastIndexOf", [Text(it), Text(needle), Int(last)]) => {
            int(strings::last_index_of(it, needle, *last)?)
        }
        ("join", [List(items)]) => text(strings::join(items, "")?),
        ("join", [List(items), Text(separator)]) => text(strings::join(items, separator)?),
        ("matches", [Text(it), Variant::Pattern(pattern)]) => boolean(pattern.is_match(it)?),
        ("matches", [Text(it), Text(source)]) => boolean(pattern::is_match(it, source)?),
        ("replace", [Text(it), Text(old), Text(new)]) => text(strings::replace(it, old, new, -1)?),
        ("replace", [Text(it), Text(old), Text(new), Int(limit)]) => {
            text(strings::replace(it, old, new, *limit)?)
        }
        ("split", [Text(it), Text(separator)]) => strings::split(it, separator, -1)?,
        ("split", [Text(it), Text(separator), Int(limit)]) => strings::split(it, separator, *limit)?,

        ("isQuantity", [Text(it)]) => boolean(Quantity::parse(it).err() != Some(ParseError::Invalid)),
        ("quantity", [Text(it)]) => quantity(Quantity::parse(it).map_err(|error| error.to_string())?),
        (_, [Variant::Quantity(own), rest @ ..]) => match (name, rest) {
            ("add", [Variant::Quantity(other)]) => quantity(own.plus(other)),
            ("sub", [Variant::Quantity(other)]) => quantity(own.plus(&other.negated())),
            ("add", [Int(other)]) => quantity(own.plus(&(*other).into())),
            ("sub", [Int(other)]) => quantity(own.plus(&Quantity::from(*other).negated())),
            ("compareTo", [Variant::Quantity(other)]) => int(own.compare(other) as i64),
            ("isGreaterThan", [Variant::Quantity(other)]) => boolean(own.compare(other).is_gt()),
            ("isLessThan", [Variant::Quantity(other)]) => boolean(own.compare(other).is_lt()),
            ("isInteger", []) => boolean(own.as_integer().is_some()),
            ("asInteger", []) => {
                int(own.as_integer().ok_or("the quantity is not written as a 64-bit integer")?)
            }
            ("asApproximateFloat", []) => double(own.as_float()),
            _ => return Ok(None),
        },

        ("duration", [Text(it)]) => duration(Some(duration::parse(it).ok_or_else(|| unreadable(it))?))?,
        ("timestamp", [Text(it)]) => instant(Some(Timestamp::parse(it).ok_or_else(|| unreadable(it))?))?,
        ("timestamp", [Int(seconds)]) => instant(Timestamp::from_seconds(*seconds))?,
        ("_+_", [Duration(nanos), Variant::Timestamp(at)]) => instant(at.plus(*nanos))?,
        (_, [Duration(own), rest @ ..]) => match (name, rest) {
            ("duration", []) => duration(Some(*own))?,
            ("int", []) => int(*own),
            ("-_", []) => duration(own.checked_neg())?,
            ("_+_", [Duration(other)]) => duration(own.checked_add(*other))?,
            ("_-_", [Duration(other)]) => duration(own.checked_sub(*other))?,
            (_, []) => return Ok(duration::get(*own, name).map(int)),
            _ => return Ok(None),
        },
        (_, [Variant::Timestamp(own), rest @ ..]) => match (name, rest) {
            ("timestamp", []) => instant(Some(*own))?,
            ("int", []) => int(own.seconds()),
            ("_+_", [Duration(nanos)]) => instant(own.plus(*nanos))?,
            ("_-_", [Duration(nanos)]) => instant(nanos.checked_neg().and_then(|nanos| own.plus(nanos)))?,
            ("_-_", [Variant::Timestamp(other)]) => duration((own.nanos() - other.nanos()).try_into().ok())?,
            (_, []) => return Ok(own.get(name, 0).map(int)),
            (_, [Text(zone)]) => {
                return Ok(timestamp::parse_zone(zone).and_then(|zone| own.get(name, zone)).map(int));
            }
            _ => return Ok(None),
        },
        _ => return Ok(None),
    }))
}

fn custom(value: Option<Custom>, error: &str) -> Result<Boxed, String> {
    Ok(Box::new(value.ok_or(error)?))
}
