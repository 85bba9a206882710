//! Durations as Go has them: a signed 64-bit count of nanoseconds.

pub const SECOND: i64 = 1_000_000_000;
const MILLISECOND: i64 = SECOND / 1_000;
const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;

/// Reads what Go's `time.ParseDuration` reads, such as `-1h30m` and `1.5s`.
pub fn parse(text: &str) -> Option<i64> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0_u64;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        total = total.checked_add(term(number, unit)?)?;
        rest = tail;
        if rest.is_empty() {
            return if text.starts_with('-') {
                0_i64.checked_sub_unsigned(total)
            } else {
                total.try_into().ok()
            };
        }
    }
}

fn term(number: &str, unit: &str) -> Option<u64> {
    let unit = match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => MILLISECOND,
        "s" => SECOND,
        "m" => MINUTE,
        "h" => HOUR,
        _ => return None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return None;
    }
    // Go keeps as many digits of the fraction as fit in 63 bits, and scales them in floating point.
    let (mut digits, mut scale) = (0_i64, 1.0);
    for digit in fraction.bytes() {
        let Some(more) = digits.checked_mul(10).and_then(|it| it.checked_add((digit - b'0').into())) else {
            break;
        };
        (digits, scale) = (more, scale * 10.0);
    }
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().ok()? };
    whole.checked_mul(unit as u64)?.checked_add((digits as f64 * (unit as f64 / scale)) as u64)
}

/// The result of `string(duration)`, such as `90.5s`.
pub fn to_text(nanos: i64) -> String {
    format!("{}s", in_units(nanos, SECOND))
}

/// The result of a method such as `getHours`: the whole duration in that unit, truncated.
pub fn get(nanos: i64, method: &str) -> Option<i64> {
    Some(match method {
        "getHours" => in_units(nanos, HOUR) as i64,
        "getMinutes" => in_units(nanos, MINUTE) as i64,
        "getSeconds" => in_units(nanos, SECOND) as i64,
        "getMilliseconds" => nanos / MILLISECOND,
        _ => return None,
    })
}

fn in_units(nanos: i64, unit: i64) -> f64 {
    (nanos / unit) as f64 + (nanos % unit) as f64 / unit as f64
}
