//! Kubernetes' quantities, such as `500m` and `2Gi`.

use std::cmp::Ordering;

use num_bigint::BigInt;

/// The limit on a quantity's digits and on its exponent, which bounds the cost of arithmetic.
const MAX_DIGITS: usize = 1_000;
/// Kubernetes rounds up to this power of ten.
const NANO: i32 = -9;

/// `digits` times ten to the power of `scale`.
#[derive(Clone, Debug)]
pub struct Quantity {
    digits: BigInt,
    scale: i32,
    /// Whether Kubernetes holds the digits in an int64. Only then does it convert the quantity to an integer.
    is_compact: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error("the text is not a quantity")]
    Invalid,
    #[error("a quantity's exponent and its count of digits are limited to {MAX_DIGITS}")]
    TooLong,
}

impl Quantity {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (number, suffix) = unsigned
            .split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let (doublings, exponent) = parse_suffix(suffix).ok_or(ParseError::Invalid)?;
        let significant = whole.trim_start_matches('0');
        let (whole_digits, scale) = (significant.len().max(1), i64::from(exponent) - fraction.len() as i64);
        let is_compact = match doublings {
            0 => whole_digits + fraction.len() <= 18 && scale >= NANO.into(),
            _ => fraction.is_empty() && whole_digits + doublings * 3 / 10 <= 14,
        };
        // In the compact form, Kubernetes reads no digits at all, as in `Mi`, as zero.
        let has_digits = !whole.is_empty() || !fraction.is_empty();
        if text.is_empty() || fraction.contains('.') || !(has_digits || is_compact) {
            return Err(ParseError::Invalid);
        }
        if whole_digits + fraction.len() > MAX_DIGITS || exponent.unsigned_abs() as usize > MAX_DIGITS {
            return Err(ParseError::TooLong);
        }
        let digits: BigInt = format!("0{significant}{fraction}").parse().map_err(|_| ParseError::Invalid)?;
        let mut quantity = Self { digits: digits << doublings, scale: scale as i32, is_compact };
        if !is_compact {
            quantity = Self { digits: quantity.digits_at(NANO), scale: NANO, is_compact };
            let largest_binary = Self { is_compact, ..i64::MAX.into() };
            if doublings > 0 && quantity.compare(&largest_binary).is_gt() {
                quantity = largest_binary;
            }
        }
        Ok(if text.starts_with('-') { quantity.negated() } else { quantity })
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        let scale = self.scale.min(other.scale);
        self.digits_at(scale).cmp(&other.digits_at(scale))
    }

    pub fn negated(&self) -> Self {
        Self { digits: -&self.digits, ..*self }
    }

    pub fn plus(&self, other: &Self) -> Self {
        let are_compact = self.is_compact && other.is_compact;
        // Adding to or from zero keeps the other side's scale, on which `as_integer` depends.
        if are_compact && (other.digits == BigInt::ZERO || self.digits == BigInt::ZERO) {
            return if other.digits == BigInt::ZERO { self } else { other }.clone();
        }
        let scale = self.scale.min(other.scale);
        let (left, right) = (self.digits_at(scale), other.digits_at(scale));
        let digits = &left + &right;
        let is_compact =
            are_compact && [&left, &right, &digits].into_iter().all(|it| i64::try_from(it).is_ok());
        Self { digits, scale, is_compact }
    }

    /// As in Kubernetes, this depends on how the quantity was written: `1000m` and `1.5Gi` are not integers.
    pub fn as_integer(&self) -> Option<i64> {
        (self.is_compact && self.scale >= 0).then(|| self.digits_at(0).try_into().ok())?
    }

    /// Takes Kubernetes' steps, so that the result has the same rounding errors.
    pub fn as_float(&self) -> f64 {
        let float = |text: String| text.parse().unwrap_or(f64::NAN);
        let steps = self.scale.abs();
        let power: f64 = float(format!("1e{}", steps - steps % 32)) * float(format!("1e{}", steps % 32));
        float(self.digits.to_string()) * if self.scale < 0 { 1.0 / power } else { power }
    }

    /// The digits at another scale. Only `parse` asks for a coarser one: its digits are positive, and round up.
    fn digits_at(&self, scale: i32) -> BigInt {
        let factor = BigInt::from(10).pow(self.scale.abs_diff(scale));
        if scale <= self.scale { &self.digits * factor } else { (&self.digits + &factor - 1) / factor }
    }
}

impl From<i64> for Quantity {
    fn from(value: i64) -> Self {
        Self { digits: value.into(), scale: 0, is_compact: true }
    }
}

/// Returns the power of two and the power of ten that a suffix stands for.
fn parse_suffix(suffix: &str) -> Option<(usize, i32)> {
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    let binary = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
    match (binary, position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"])) {
        (Some(index), _) => Some((10 * (index + 1), 0)),
        (_, Some(index)) => Some((0, 3 * index as i32 + NANO)),
        // Kubernetes too keeps only the low 32 bits of an exponent.
        _ => Some((0, suffix.strip_prefix(['e', 'E'])?.parse::<i64>().ok()? as i32)),
    }
}
