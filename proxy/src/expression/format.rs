//! `string()` and `format()`. Kubernetes has version 2 of cel-go's string library, whose `format` differs
//! from the later one in the `cel` crate: it quotes the strings in a list, and groups thousands in `%f`.

use cel::common::value::Val;

use super::{
    duration, limits, number,
    value::{self, Variant},
};

const MAX_PRECISION: usize = 100;

/// A part of a template, such as `%.2f`.
struct Clause {
    verb: char,
    precision: usize,
}

/// The result of `string(value)`, for the types that have one.
pub fn to_text(value: Variant<'_>) -> Option<String> {
    Some(match value {
        Variant::Bool(value) => value.to_string(),
        Variant::Int(value) => value.to_string(),
        Variant::Uint(value) => value.to_string(),
        Variant::Double(value) => number::to_text(value),
        Variant::Text(text) => text.to_owned(),
        Variant::Bytes(bytes) => str::from_utf8(bytes).ok()?.to_owned(),
        Variant::Duration(nanos) => duration::to_text(nanos),
        Variant::Timestamp(timestamp) => timestamp.to_string(),
        _ => return None,
    })
}

pub fn format(mut template: &str, arguments: &[Box<dyn Val + '_>]) -> Result<String, String> {
    let (mut out, mut arguments) = (String::new(), arguments.iter());
    limits::charge(template.len())?;
    while let Some(clause) = next_clause(&mut template, &mut out)? {
        let argument = arguments.next().ok_or("format() has too few arguments")?.as_ref();
        let text = clause
            .apply(Variant::of(argument))
            .ok_or_else(|| format!("%{} cannot format this {}", clause.verb, argument.get_type().name()))?;
        limits::charge(text.len().max(value::size(argument)))?;
        out += &text;
    }
    Ok(out)
}

/// Checks a constant template against the static types of its arguments.
pub fn check(mut template: &str, types: &[&str]) -> Result<(), String> {
    let mut types = types.iter();
    while let Some(Clause { verb, .. }) = next_clause(&mut template, &mut String::new())? {
        let given = *types.next().ok_or("format() has too few arguments")?;
        let fits = match verb {
            's' => !matches!(given, "optional" | "quantity"),
            'f' | 'e' => matches!(given, "double" | "string"),
            'b' => matches!(given, "int" | "uint" | "bool"),
            'x' | 'X' => matches!(given, "int" | "uint" | "string" | "bytes"),
            _ => matches!(given, "int" | "uint"),
        };
        if !fits && given != "dyn" {
            return Err(format!("%{verb} cannot format a value of type {given}"));
        }
    }
    types.next().map_or(Ok(()), |_| Err("format() has too many arguments".into()))
}

/// Moves the text before the next clause from `template` to `out`, and takes the clause.
fn next_clause(template: &mut &str, out: &mut String) -> Result<Option<Clause>, String> {
    while let Some((before, after)) = template.split_once('%') {
        *out += before;
        if let Some(after) = after.strip_prefix('%') {
            out.push('%');
            *template = after;
            continue;
        }
        let (precision, after) = match after.strip_prefix('.') {
            Some(after) => after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len())),
            None => ("6", after),
        };
        let precision = precision.parse().ok().filter(|precision| *precision <= MAX_PRECISION);
        let mut after = after.chars();
        let (Some(precision), Some(verb)) =
            (precision, after.next().filter(|verb| "sdfebxXo".contains(*verb)))
        else {
            return Err(format!(
                "format() has %s, %d, %f, %e, %b, %x, %X and %o, with a precision up to {MAX_PRECISION}"
            ));
        };
        *template = after.as_str();
        return Ok(Some(Clause { verb, precision }));
    }
    *out += template;
    Ok(None)
}

impl Clause {
    fn apply(&self, value: Variant<'_>) -> Option<String> {
        match (self.verb, value) {
            ('s', Variant::Null | Variant::Type(_) | Variant::List(_) | Variant::Map(_)) => literal(value),
            ('s', _) => to_text(value),
            ('f' | 'e', Variant::Double(number)) => Some(self.double(number)),
            ('f' | 'e', Variant::Text(text @ ("NaN" | "Infinity" | "-Infinity"))) => {
                Some(self.double(number::parse(text)?))
            }
            ('b', Variant::Bool(value)) => self.integer(value.into()),
            (_, Variant::Int(number)) => self.integer(number.into()),
            (_, Variant::Uint(number)) => self.integer(number.into()),
            (_, Variant::Text(text)) => self.apply(Variant::Bytes(text.as_bytes())),
            ('x', Variant::Bytes(bytes)) => Some(bytes.iter().map(|byte| format!("{byte:02x}")).collect()),
            ('X', Variant::Bytes(bytes)) => Some(bytes.iter().map(|byte| format!("{byte:02X}")).collect()),
            _ => None,
        }
    }

    fn integer(&self, number: i128) -> Option<String> {
        let (sign, magnitude) = (if number < 0 { "-" } else { "" }, number.unsigned_abs());
        Some(match self.verb {
            'd' => number.to_string(),
            'b' => format!("{sign}{magnitude:b}"),
            'o' => format!("{sign}{magnitude:o}"),
            'x' => format!("{sign}{magnitude:x}"),
            'X' => format!("{sign}{magnitude:X}"),
            _ => return None,
        })
    }

    /// Writes a number for the locale en-US. For `%e`, Kubernetes takes the precision as a width.
    fn double(&self, number: f64) -> String {
        let (precision, magnitude) = (self.precision, number.abs());
        let digits = if number.is_nan() {
            "NaN".into()
        } else if number.is_infinite() {
            "∞".into()
        } else if self.verb == 'f' {
            let mut digits = format!("{magnitude:.precision$}");
            for at in (1..digits.find('.').unwrap_or(digits.len())).rev().skip(2).step_by(3) {
                digits.insert(at, ',');
            }
            digits
        } else {
            let text = format!("{magnitude:.6e}");
            let (digits, exponent) = number::split_exponent(&text);
            let raise = |c: char| "⁰¹²³⁴⁵⁶⁷⁸⁹".chars().nth(c.to_digit(10)? as usize);
            let raised: String = format!("{:02}", exponent.abs()).chars().filter_map(raise).collect();
            format!("{digits}×10{}{raised}", if exponent < 0 { "⁻" } else { "" })
        };
        let text = format!("{}{digits}", if number < 0.0 { "-" } else { "" });
        if self.verb == 'e' { format!("{text:>precision$}") } else { text }
    }
}

/// Writes a value as `%s` does inside a list or a map.
fn literal(value: Variant<'_>) -> Option<String> {
    let of = |value: &dyn Val| literal(Variant::of(value));
    Some(match value {
        Variant::Null => "null".into(),
        Variant::Type(name) => name.into(),
        // One double can take over 300 digits.
        Variant::Double(number) if number.is_finite() => {
            Some(format!("{number:.6}")).filter(|text| limits::charge(text.len()).is_ok())?
        }
        Variant::Double(_) | Variant::Text(_) => quote(&to_text(value)?),
        Variant::Bytes(_) => format!("b{}", quote(&to_text(value)?)),
        Variant::Duration(_) => format!("duration({})", quote(&to_text(value)?)),
        Variant::Timestamp(_) => format!("timestamp({})", quote(&to_text(value)?)),
        Variant::List(items) => {
            format!(
                "[{}]",
                items.iter().map(|item| of(item.as_ref())).collect::<Option<Vec<_>>>()?.join(", ")
            )
        }
        Variant::Map(map) => {
            let entries = map.iter().map(|(key, value)| of(key.inner()).zip(of(value.as_ref())));
            let mut entries = entries.collect::<Option<Vec<_>>>()?;
            entries.sort();
            let entries: Vec<_> = entries.iter().map(|(key, value)| format!("{key}:{value}")).collect();
            format!("{{{}}}", entries.join(", "))
        }
        _ => to_text(value)?,
    })
}

/// Writes Go's `%q`.
fn quote(text: &str) -> String {
    // Rust and Go escape the same characters, except that Rust escapes a combining mark which comes first.
    let is_printable = |c: char| format!("a{c}").escape_debug().count() == 2;
    let mut out = String::from('"');
    for c in text.chars() {
        match (c, u32::from(c)) {
            ('"' | '\\', _) => out.extend(['\\', c]),
            (' '..='~', _) => out.push(c),
            (_, code @ 7..=13) => out.extend(['\\', b"abtnvfr"[code as usize - 7].into()]),
            (_, code @ ..0x80) => out += &format!("\\x{code:02x}"),
            _ if is_printable(c) => out.push(c),
            (_, code @ ..0x1_0000) => out += &format!("\\u{code:04x}"),
            (_, code) => out += &format!("\\U{code:08x}"),
        }
    }
    out + "\""
}
