//! The APIBinding on which a read depends.

use std::sync::Arc;

use super::Replica;
use crate::workspace::{Binding, Bindings, Export, Follower, TrackerError};

pub struct Bond {
    bindings: Follower<Bindings>,
    export: Export,
    /// For a virtual resource: its group, name and schema.
    resource: Option<[String; 3]>,
}

impl Bond {
    pub(super) fn to_export(bindings: Follower<Bindings>, export: Export) -> Self {
        Self { bindings, export, resource: None }
    }

    pub(super) fn to_resource(bindings: Follower<Bindings>, export: Export, resource: [&str; 3]) -> Self {
        Self { bindings, export, resource: Some(resource.map(str::to_owned)) }
    }

    pub fn holds(&mut self) -> Result<bool, TrackerError> {
        let Some([group, resource, schema]) = &self.resource else {
            return Ok(self.binding()?.is_some());
        };
        Ok(self.bindings.current()?.serving(group, resource).is_some_and(|(binding, bound)| {
            binding.export == self.export && !bound.is_stored && bound.schema == *schema
        }))
    }

    pub(super) fn binding(&mut self) -> Result<Option<Arc<Binding>>, TrackerError> {
        Ok(self.bindings.current()?.to(&self.export).cloned())
    }

    /// Returns when `holds` may have a new answer.
    pub async fn changed(&mut self) {
        self.bindings.changed().await;
    }

    /// Returns once a binding gives `replica` a type that the workspace serves.
    pub async fn takes_over(mut self, replica: Arc<Replica>) {
        let config = &replica.config;
        let wins = |binding: Arc<Binding>| {
            !config.yields() || binding.resource(&config.group, &config.resource).is_some()
        };
        while !self.binding().is_ok_and(|binding| binding.is_some_and(wins)) {
            self.changed().await;
        }
    }
}
