//! Notices when a workspace's types may have changed, from watches on its CRDs and its APIBindings.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Bindings;
use crate::{
    api::accept::Format,
    rewrite::{Item, Malformed},
    upstream::reflector::{ClusterView, Contents, State},
};

/// After a refusal, the watch on CRDs is tried again this much later.
const RETRY_REFUSED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct TypeWatch {
    definitions: Option<Arc<ClusterView<Definitions>>>,
    refused_at: Option<Instant>,
    /// The definitions and the bindings' version, and when they were first seen.
    seen: Option<((Definitions, u64), Instant)>,
}

/// Each definition's revision, by its name.
#[derive(Clone, Default, PartialEq)]
pub struct Definitions(Arc<BTreeMap<Box<str>, u64>>);

impl TypeWatch {
    pub fn is_watching(&self) -> bool {
        self.definitions.is_some() && self.seen.is_some()
    }

    /// `None` unless both watches are connected. `bindings` is not called before the CRDs can be watched.
    pub fn unchanged_since(
        &mut self,
        watch_definitions: impl FnOnce() -> Arc<ClusterView<Definitions>>,
        bindings: impl FnOnce() -> State<Bindings>,
    ) -> Option<Instant> {
        if self.refused_at.is_some_and(|refused_at| refused_at.elapsed() < RETRY_REFUSED) {
            return None;
        }
        let definitions = self.definitions.get_or_insert_with(watch_definitions).state();
        if definitions.failure.as_ref().is_some_and(|(_, error)| matches!(error.code(), Some(403 | 404))) {
            (self.definitions, self.refused_at) = (None, Some(Instant::now()));
        }
        let now = (definitions.live()?, bindings().live()?.version());
        self.seen.take_if(|(seen, _)| *seen != now);
        Some(self.seen.get_or_insert((now, Instant::now())).1)
    }
}

impl Contents for Definitions {
    const FORMAT: Format = Format::Metadata { version: "v1" };

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed> {
        Arc::make_mut(&mut self.0).insert(name.into(), Item::parse(object, false)?.revision()?);
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        Arc::make_mut(&mut self.0).remove(name);
    }

    fn len(&self) -> usize {
        self.0.len()
    }
}
