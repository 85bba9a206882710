//! Brings the ages in a stored Table row up to date, in the words that the API server would use.

use std::time::SystemTime;

use serde::Deserialize;
use serde_json::value::RawValue;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use super::{Malformed, Template};

/// How the API server describes the Age column of a built-in type, and of a CRD that has no columns.
pub(super) const DEFAULT_AGE: &str =
    "CreationTimestamp is a timestamp representing the server time when this object was created.";
/// How it describes a CRD's column that shows the age, unless the CRD has a description.
const CUSTOM_AGE: &str =
    "Custom resource definition column (in JSONPath format): .metadata.creationTimestamp";

/// The positions of the columns that show an object's age.
#[derive(Clone, Default)]
pub struct AgeColumns(Vec<usize>);

#[derive(Deserialize)]
struct Column {
    r#type: String,
    #[serde(default)]
    description: String,
}

impl AgeColumns {
    /// Reads a Table's `columnDefinitions`. `None` if a column counts from a time that the row does not hold.
    pub fn of(definitions: &[u8]) -> Option<Self> {
        let mut positions = Vec::new();
        for (position, column) in serde_json::from_slice::<Vec<Column>>(definitions).ok()?.iter().enumerate()
        {
            let is_date = column.r#type == "date";
            if column.description.starts_with(DEFAULT_AGE) || is_date && column.description == CUSTOM_AGE {
                positions.push(position);
            } else if is_date {
                return None;
            }
        }
        Some(Self(positions))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn refresh(&self, row: &Template, now: SystemTime) -> Result<Template, Malformed> {
        let created = row.metadata()?.text("creationTimestamp")?.unwrap_or_default().into_owned();
        let (age, created) = (format!("\"{}\"", age(&created, now)), format!("\"{created}\""));
        row.with_cells(|cells| {
            let cells: Vec<&RawValue> = serde_json::from_str(cells)?;
            let cells = cells.iter().enumerate().map(|(position, cell)| match cell.get() {
                // A column with the same description can show the time itself.
                cell if self.0.contains(&position) && cell != created => &age,
                cell => cell,
            });
            Ok(format!("[{}]", cells.collect::<Vec<_>>().join(",")))
        })
    }
}

/// The text of a cell that shows the time since `timestamp`.
pub(super) fn age(timestamp: &str, now: SystemTime) -> String {
    match OffsetDateTime::parse(timestamp, &Rfc3339) {
        Ok(then) => human_duration((OffsetDateTime::from(now) - then).whole_seconds()),
        Err(_) => "<unknown>".into(),
    }
}

/// Gives what `HumanDuration` in Kubernetes' apimachinery gives.
fn human_duration(seconds: i64) -> String {
    const MINUTE: (i64, &str) = (60, "m");
    const HOUR: (i64, &str) = (3_600, "h");
    const DAY: (i64, &str) = (86_400, "d");
    const YEAR: (i64, &str) = (365 * DAY.0, "y");
    // Below each bound, an age has this unit, and its remainder may have a second one.
    let steps = [
        (2 * MINUTE.0, (1, "s"), None),
        (10 * MINUTE.0, MINUTE, Some((1, "s"))),
        (3 * HOUR.0, MINUTE, None),
        (8 * HOUR.0, HOUR, Some(MINUTE)),
        (2 * DAY.0, HOUR, None),
        (8 * DAY.0, DAY, Some(HOUR)),
        (2 * YEAR.0, DAY, None),
        (8 * YEAR.0, YEAR, Some(DAY)),
    ];
    if seconds < -1 {
        return "<invalid>".into();
    }
    let seconds = seconds.max(0);
    let (_, (size, unit), second) =
        steps.into_iter().find(|step| seconds < step.0).unwrap_or((0, YEAR, None));
    match second.map(|(smaller, unit)| (seconds % size / smaller, unit)) {
        Some((rest, smaller)) if rest > 0 => format!("{}{unit}{rest}{smaller}", seconds / size),
        _ => format!("{}{unit}", seconds / size),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_change_their_units_where_kubernetes_does() {
        let (hour, day, year) = (3_600, 86_400, 365 * 86_400);
        #[rustfmt::skip]
        let cases = [
            (-2, "<invalid>"), (-1, "0s"), (119, "119s"), (120, "2m"), (599, "9m59s"), (601, "10m"),
            (3 * hour - 1, "179m"), (3 * hour + 59, "3h"), (8 * hour - 1, "7h59m"), (8 * hour + 60, "8h"),
            (2 * day - 1, "47h"), (2 * day, "2d"), (8 * day - 1, "7d23h"), (8 * day + hour, "8d"),
            (2 * year - 1, "729d"), (2 * year, "2y"), (8 * year - 1, "7y364d"), (8 * year + day, "8y"),
        ];
        for (seconds, expected) in cases {
            assert_eq!(human_duration(seconds), expected);
        }
    }
}
