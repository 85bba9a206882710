//! Follows the APIBinding on which a read or a selector's result depends.

use std::sync::Arc;

use super::{Binding, Bindings, Export, Follower, TrackerError};

/// Always in a `Box`, since most reads have none and would otherwise carry its size.
pub struct BindingWatch {
    pub bindings: Follower<Bindings>,
    export: Export,
    /// For a virtual resource: its group, its name and its schema's UID.
    resource: Option<[String; 3]>,
}

impl BindingWatch {
    pub fn of_export(bindings: Follower<Bindings>, export: Export) -> Box<Self> {
        Box::new(Self { bindings, export, resource: None })
    }

    pub fn of_resource(bindings: Follower<Bindings>, export: Export, resource: [&str; 3]) -> Box<Self> {
        Box::new(Self { bindings, export, resource: Some(resource.map(str::to_owned)) })
    }

    /// Whether the workspace is bound to the export, and still gets the virtual resource from it.
    pub fn is_bound(&mut self) -> Result<bool, TrackerError> {
        let Some([group, resource, schema]) = &self.resource else {
            return Ok(self.binding()?.is_some());
        };
        Ok(self.bindings.current()?.serving(group, resource).is_some_and(|(binding, bound)| {
            binding.export == self.export && !bound.is_stored && bound.schema == *schema
        }))
    }

    /// The APIBinding, once its phase is `Bound`.
    pub fn binding(&mut self) -> Result<Option<Arc<Binding>>, TrackerError> {
        Ok(self.bindings.current()?.bound_to(&self.export).cloned())
    }
}
