//! Timestamps as CEL has them in Kubernetes, without named time zones.

use std::{fmt, ops::RangeInclusive};

use time::{Date, Month, OffsetDateTime};

const SECOND: i128 = super::duration::SECOND as i128;
/// The years 1 to 9999, in Unix seconds.
const RANGE: RangeInclusive<i128> = -62_135_596_800..=253_402_300_799;
/// The Gregorian calendar, weekdays included, repeats every 400 years.
const CYCLE: i128 = 146_097 * 86_400 * SECOND;

#[derive(Clone, Copy, Debug)]
pub struct Timestamp {
    /// Since 1970.
    nanos: i128,
    /// In minutes east of UTC, as it was written. Only `string()` shows it.
    offset: i32,
}

impl Timestamp {
    fn new(nanos: i128, offset: i32) -> Option<Self> {
        RANGE.contains(&nanos.div_euclid(SECOND)).then_some(Self { nanos, offset })
    }

    pub fn from_seconds(seconds: i64) -> Option<Self> {
        Self::new(i128::from(seconds) * SECOND, 0)
    }

    /// Reads RFC 3339 as Go does: with capital `T` and `Z` and no leap second, but also with a one-digit
    /// hour, a decimal comma, or an offset of up to 24:60.
    pub fn parse(text: &str) -> Option<Self> {
        let (date, rest) = text.split_once('T')?;
        let (clock, zone) = rest.split_at(rest.find(['Z', '+', '-'])?);
        let (clock, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, "0"));
        let [year, month, day] = numbers(date, '-', [4..=4, 2..=2, 2..=2])?;
        let [hour, minute, second] = numbers(clock, ':', [1..=2, 2..=2, 2..=2])?;
        let offset = match zone {
            "Z" => 0,
            _ => parse_offset(zone.strip_prefix(['+', '-'])?, zone.starts_with('-'), 2..=2, 60)?,
        };
        if fraction.is_empty() || !fraction.bytes().all(|c| c.is_ascii_digit()) {
            return None;
        }
        let date =
            Date::from_calendar_date(year.into(), Month::try_from(month as u8).ok()?, day as u8).ok()?;
        let local = date.with_hms(hour as u8, minute as u8, second as u8).ok()?.assume_utc();
        let seconds = i128::from(local.unix_timestamp()) - i128::from(offset) * 60;
        Self::new(seconds * SECOND + format!("{fraction:0<9.9}").parse::<i128>().ok()?, offset)
    }

    pub fn nanos(self) -> i128 {
        self.nanos
    }

    pub fn seconds(self) -> i64 {
        self.nanos.div_euclid(SECOND) as i64
    }

    pub fn is_earliest(self) -> bool {
        self.nanos == RANGE.start() * SECOND
    }

    pub fn plus(self, nanos: i64) -> Option<Self> {
        Self::new(self.nanos + i128::from(nanos), self.offset)
    }

    /// The result of a method such as `getHours`, in the zone that is `offset` minutes east of UTC.
    pub fn get(self, method: &str, offset: i32) -> Option<i64> {
        let (year, local) = self.local(offset);
        Some(match method {
            "getFullYear" => year,
            "getMonth" => local.month() as i64 - 1,
            "getDayOfYear" => i64::from(local.ordinal()) - 1,
            "getDayOfMonth" => i64::from(local.day()) - 1,
            "getDate" => local.day().into(),
            "getDayOfWeek" => local.weekday().number_days_from_sunday().into(),
            "getHours" => local.hour().into(),
            "getMinutes" => local.minute().into(),
            "getSeconds" => local.second().into(),
            "getMilliseconds" => local.millisecond().into(),
            _ => return None,
        })
    }

    /// The local year, and a date with the same other fields. The `time` crate has no year 10000, which an
    /// offset can reach, so that date is taken from the 400 years after 1970.
    fn local(self, offset: i32) -> (i64, OffsetDateTime) {
        let nanos = self.nanos + i128::from(offset) * 60 * SECOND;
        let local = OffsetDateTime::from_unix_timestamp_nanos(nanos.rem_euclid(CYCLE))
            .unwrap_or(OffsetDateTime::UNIX_EPOCH);
        (i64::from(local.year()) + 400 * nanos.div_euclid(CYCLE) as i64, local)
    }
}

/// Writes Go's `RFC3339Nano`.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (year, local) = self.local(self.offset);
        let (hour, minute, second) = local.to_hms();
        write!(
            f,
            "{year:04}-{:02}-{:02}T{hour:02}:{minute:02}:{second:02}",
            local.month() as u8,
            local.day()
        )?;
        f.write_str(format!(".{:09}", local.nanosecond()).trim_end_matches('0').trim_end_matches('.'))?;
        let (sign, minutes) = (if self.offset < 0 { '-' } else { '+' }, self.offset.abs());
        if minutes == 0 {
            f.write_str("Z")
        } else {
            write!(f, "{sign}{:02}:{:02}", minutes / 60, minutes % 60)
        }
    }
}

/// Reads the argument of a method such as `getHours`: `UTC`, or an offset like `-08:00`. Returns minutes.
pub fn parse_zone(zone: &str) -> Option<i32> {
    match zone {
        "UTC" | "" => Some(0),
        _ => parse_offset(zone.strip_prefix(['+', '-']).unwrap_or(zone), zone.starts_with('-'), 1..=2, 59),
    }
}

fn parse_offset(
    text: &str,
    is_west: bool,
    hour_digits: RangeInclusive<usize>,
    max_minutes: u16,
) -> Option<i32> {
    let [hours, minutes] = numbers(text, ':', [hour_digits, 2..=2])?;
    let offset = i32::from(hours * 60 + minutes);
    (hours <= 24 && minutes <= max_minutes).then_some(if is_west { -offset } else { offset })
}

/// Splits `text` into exactly `N` numbers, each with an allowed count of digits.
fn numbers<const N: usize>(
    text: &str,
    separator: char,
    digits: [RangeInclusive<usize>; N],
) -> Option<[u16; N]> {
    let (mut parts, mut numbers) = (text.splitn(N, separator), [0; N]);
    for (number, digits) in numbers.iter_mut().zip(digits) {
        let part = parts.next().filter(|part| digits.contains(&part.len()) && !part.starts_with('+'))?;
        *number = part.parse().ok()?;
    }
    Some(numbers)
}
