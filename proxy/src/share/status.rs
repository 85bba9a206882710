//! What a check has found of a Share, and the conditions that report it. No I/O.
//!
//! Any instance may write a status. So a message has nothing in which instances could differ, such as a size or a time.

use std::time::SystemTime;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::digest;

const TYPES: [&str; 4] = ["Accepted", "ExportFound", "SourceReadable", "Ready"];
/// The reason of a Share whose objects exceed `limits.shareMegabytes`.
pub const TOO_LARGE: &str = "TooLarge";

/// Why a condition is false.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub reason: &'static str,
    pub message: String,
}

/// `None` stands for a condition that was not checked, since an earlier one is false.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    pub not_accepted: Option<Refusal>,
    pub export: Option<Result<(), Refusal>>,
    pub source: Option<Result<(), Refusal>>,
    /// Whether the Share's user may read the type in all namespaces.
    pub reads_everywhere: bool,
}

/// The status in the object. A provider can edit it, so it only tells when to check and to write.
#[derive(Default)]
pub struct StoredStatus {
    digest: u64,
    /// The generation at which it is `Ready`.
    pub ready_at: Option<i64>,
    pub is_too_large: bool,
    /// The `status` and `lastTransitionTime` of each of `TYPES`.
    transitions: [Option<[Box<str>; 2]>; 4],
}

impl Refusal {
    pub fn new(reason: &'static str, message: impl std::fmt::Display) -> Self {
        Self { reason, message: format!("{message:.4096}") }
    }
}

impl Verdict {
    pub fn refused(refusal: Refusal) -> Self {
        Self { not_accepted: Some(refusal), ..Self::default() }
    }

    /// The first reason why the Share is not served. `None` if it is ready.
    pub fn refusal(&self) -> Option<&Refusal> {
        let checks = [&self.export, &self.source].into_iter().flatten();
        self.not_accepted.as_ref().or(checks.filter_map(|outcome| outcome.as_ref().err()).next())
    }

    /// The conditions, without their times.
    pub fn conditions(&self, generation: i64) -> Vec<Value> {
        let outcomes = [
            Some(self.not_accepted.as_ref()),
            self.export.as_ref().map(|it| it.as_ref().err()),
            self.source.as_ref().map(|it| it.as_ref().err()),
            Some(self.refusal()),
        ];
        let condition = |(name, outcome): (&str, Option<Option<&Refusal>>)| {
            let (status, reason, message) = match outcome {
                Some(None) => ("True", name, ""),
                Some(Some(refusal)) => ("False", refusal.reason, &*refusal.message),
                None => ("Unknown", "NotAccepted", "it is checked once the Share is accepted"),
            };
            json!({"type": name, "status": status, "reason": reason, "message": message, "observedGeneration": generation})
        };
        TYPES.into_iter().zip(outcomes).map(condition).collect()
    }

    /// The status to write in place of `stored`. `None` if that says the same.
    pub fn status_replacing(&self, stored: &StoredStatus, generation: i64) -> Option<Value> {
        let mut status = json!({"observedGeneration": generation, "conditions": self.conditions(generation)});
        (digest_of(&status) != stored.digest).then_some(())?;
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let now = Timestamp::from_second(seconds as i64).unwrap_or_default().to_string();
        for (condition, last) in status["conditions"].as_array_mut()?.iter_mut().zip(&stored.transitions) {
            let unchanged = last.as_ref().filter(|[status, _]| condition["status"] == **status);
            condition["lastTransitionTime"] = unchanged.map_or(&*now, |[_, since]| &**since).into();
        }
        Some(status)
    }
}

impl StoredStatus {
    pub fn read(status: &Value) -> Self {
        let conditions =
            TYPES.map(|name| status["conditions"].as_array()?.iter().find(|it| it["type"] == name));
        let [accepted, .., ready] = conditions;
        let transition = |condition: &Value| {
            let text = |key: &str| condition[key].as_str().filter(|text| text.len() <= 40).map(Into::into);
            Some([text("status")?, text("lastTransitionTime")?])
        };
        Self {
            digest: digest_of(status),
            ready_at: ready.filter(|it| it["status"] == "True").and(status["observedGeneration"].as_i64()),
            is_too_large: accepted.is_some_and(|it| it["reason"] == TOO_LARGE),
            transitions: conditions.map(|condition| transition(condition?)),
        }
    }
}

/// Covers all of a status but its times.
fn digest_of(status: &Value) -> u64 {
    let conditions = status["conditions"].as_array().into_iter().flatten();
    let fields = conditions
        .flat_map(|it| ["type", "status", "reason", "message", "observedGeneration"].map(|key| &it[key]));
    digest::short(fields.chain([&status["observedGeneration"]]).map(Value::to_string))
}

/// The OpenAPI schema of a Share's `status`.
pub fn schema() -> Value {
    let text = |description: &str, max: usize| json!({"type": "string", "description": description, "maxLength": max});
    let generation = json!({"type": "integer", "format": "int64", "description": "The generation of the Share that was checked."});
    let condition = json!({
        "type": "object",
        "required": ["type", "status", "reason", "message", "lastTransitionTime"],
        "properties": {
            "type": text("Accepted, ExportFound, SourceReadable or Ready.", 63),
            "status": {"type": "string", "description": "True, False or Unknown.", "enum": ["True", "False", "Unknown"]},
            "reason": text("The cause in one word.", 63),
            "message": text("What is wrong, and how to fix it.", 4096),
            "observedGeneration": generation,
            "lastTransitionTime": {"type": "string", "format": "date-time", "description": "When the status last changed."},
        },
    });
    json!({
        "description": "What vwproxy has found. It is only a report: editing it changes nothing.",
        "type": "object",
        "properties": {
            "observedGeneration": generation,
            "conditions": {
                "description": "Accepted: the Share is valid and within the limits. ExportFound: its APIExport exists. \
                    SourceReadable: its user may read the objects. Ready: all three hold, and consumers get the objects.",
                "type": "array",
                "maxItems": 8,
                "x-kubernetes-list-type": "map",
                "x-kubernetes-list-map-keys": ["type"],
                "items": condition,
            },
        },
    })
}
