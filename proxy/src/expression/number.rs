//! Converts between doubles and text as Go does.

/// Writes Go's `%g`: the fewest digits that identify the number, with an exponent from a million on.
pub fn to_text(number: f64) -> String {
    if number.is_infinite() {
        return if number > 0.0 { "+Inf" } else { "-Inf" }.into();
    }
    match split_exponent(&format!("{number:e}")) {
        (digits, exponent) if !(-4..6).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        _ => number.to_string(),
    }
}

/// Splits what Rust's `{:e}` writes.
pub fn split_exponent(text: &str) -> (&str, i32) {
    text.split_once('e').map_or((text, 0), |(digits, exponent)| (digits, exponent.parse().unwrap_or(0)))
}

/// Reads what Go's `strconv.ParseFloat` reads. Unlike Rust, it takes `1_000` and `0x1p4`, and refuses `1e999`.
pub fn parse(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let magnitude = match unsigned.as_str() {
        "inf" | "infinity" => f64::INFINITY,
        "nan" if unsigned.len() == text.len() => f64::NAN,
        _ if unsigned.starts_with(['+', '-']) => return None,
        _ => match unsigned.strip_prefix("0x") {
            // The zero lets an underscore follow the prefix.
            Some(hex) if !hex.starts_with('p') && !hex.starts_with(".p") => {
                parse_hex(&without_underscores(&format!("0{hex}"), 16)?)
            }
            _ => without_underscores(&unsigned, 10)?.parse().ok(),
        }
        .filter(|number| number.is_finite())?,
    };
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// An underscore may only stand between two digits.
fn without_underscores(text: &str, radix: u32) -> Option<String> {
    let is_digit = |c: char| c.is_digit(radix);
    let is_between_digits = |(at, _)| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit);
    text.match_indices('_').all(is_between_digits).then(|| text.replace('_', ""))
}

fn parse_hex(text: &str) -> Option<f64> {
    let (digits, exponent) = text.split_once('p')?;
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mut exponent = i64::from(exponent.parse::<i32>().ok()?) - 4 * fraction.len() as i64;
    let mut mantissa = 0_u64;
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = u64::from(digit.to_digit(16)?);
        if mantissa >> 60 == 0 {
            mantissa = mantissa << 4 | digit;
        } else {
            // A digit that does not fit only decides the rounding.
            (mantissa, exponent) = (mantissa | digit.min(1), exponent + 4);
        }
    }
    // In two steps, because the power alone can be out of range when the product is not.
    let exponent = exponent.clamp(-2_000, 2_000) as i32;
    Some(mantissa as f64 * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2))
}
