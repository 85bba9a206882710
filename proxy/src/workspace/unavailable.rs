//! The names of a workspace's children whose phase is Unavailable.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    api::accept::Format,
    rewrite::{Item, Malformed},
    upstream::reflector::Contents,
};

/// kcp copies the phase into this label, so a watch of metadata sees it.
const PHASE_LABEL: &str = "tenancy.kcp.io/phase";
pub const UNAVAILABLE: &str = "Unavailable";

/// `None` for most workspaces, which have no such child.
#[derive(Clone, Default)]
pub struct UnavailableChildren(Option<Arc<BTreeSet<Box<str>>>>);

impl UnavailableChildren {
    pub fn contains(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|names| names.contains(name))
    }
}

impl Contents for UnavailableChildren {
    const FORMAT: Format = Format::Metadata { version: "v1" };

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed> {
        match Item::parse(object, false)?.labels()?[PHASE_LABEL] == UNAVAILABLE {
            true => drop(Arc::make_mut(self.0.get_or_insert_default()).insert(name.into())),
            false => self.remove(name),
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        if let Some(names) = &mut self.0 {
            Arc::make_mut(names).remove(name);
        }
    }

    fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |names| names.len())
    }
}
