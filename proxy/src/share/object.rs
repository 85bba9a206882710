//! Share objects as a shard's watch delivers them, cut down and bounded for each provider. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::status::StoredStatus;
use crate::{
    api::accept::Format,
    rewrite::{Malformed, pruned},
    upstream::reflector::Contents,
};

/// A larger `spec` is not kept, and its Share is not accepted.
pub const MAX_SPEC_BYTES: usize = 16 << 10;
/// Only a provider's oldest Shares are kept, so any later ones get no status either.
pub const MAX_KEPT: usize = 1_000;

pub struct ShareObject {
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub resource_version: String,
    /// Its `creationTimestamp`, which sorts as text.
    pub created: String,
    /// The next three are also known of a `spec` that is invalid or too large.
    pub group: String,
    pub resource: String,
    pub export: String,
    /// As JSON. `None` if it is too large.
    pub spec: Option<Box<str>>,
    pub status: StoredStatus,
}

/// One provider's Shares, by name.
#[derive(Clone, Default)]
pub struct ShareObjects {
    by_name: Arc<BTreeMap<Box<str>, Arc<ShareObject>>>,
    has_dropped: bool,
}

impl ShareObject {
    /// Never fails on what a provider has written, since that would break the watch for all providers.
    fn read(name: &str, object: &Value) -> Self {
        let text = |value: &Value| format!("{:.253}", value.as_str().unwrap_or_default());
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        Self {
            name: name.to_owned(),
            uid: text(&metadata["uid"]),
            generation: metadata["generation"].as_i64().unwrap_or_default(),
            resource_version: text(&metadata["resourceVersion"]),
            created: text(&metadata["creationTimestamp"]),
            group: text(&spec["group"]),
            resource: text(&spec["resource"]),
            export: text(&spec["export"]),
            spec: Some(spec.to_string()).filter(|json| json.len() <= MAX_SPEC_BYTES).map(Into::into),
            status: StoredStatus::read(&object["status"]),
        }
    }

    /// Orders Shares from the oldest to the newest, in the same way on every instance.
    pub fn age(&self) -> (&str, &str) {
        (&self.created, &self.name)
    }
}

impl ShareObjects {
    pub fn oldest_first(&self) -> Vec<Arc<ShareObject>> {
        let mut all: Vec<_> = self.by_name.values().cloned().collect();
        all.sort_by(|a, b| a.age().cmp(&b.age()));
        all
    }

    /// Whether so many Shares were deleted that one that was dropped may now be among the first `limit`.
    pub fn needs_list(&self, limit: usize) -> bool {
        self.has_dropped && self.len() < limit
    }
}

impl Contents for ShareObjects {
    const FORMAT: Format = Format::Object;

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed> {
        let by_name = Arc::make_mut(&mut self.by_name);
        by_name.insert(name.into(), Arc::new(ShareObject::read(name, &pruned(object).unwrap_or_default())));
        if by_name.len() > MAX_KEPT
            && let Some(newest) = by_name.values().max_by(|a, b| a.age().cmp(&b.age())).cloned()
        {
            by_name.remove(&*newest.name);
            self.has_dropped = true;
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        Arc::make_mut(&mut self.by_name).remove(name);
    }

    fn len(&self) -> usize {
        self.by_name.len()
    }
}
