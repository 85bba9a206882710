//! A workspace's APIBindings, cut down to what routing needs. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{api::accept::Format, rewrite::Malformed, upstream::mirror::Contents};

#[derive(Clone, Default)]
pub struct Bindings(Arc<BTreeMap<Box<str>, Arc<Binding>>>);

pub struct Binding {
    pub export: Export,
    is_bound: bool,
    resources: Vec<BoundResource>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Export {
    /// The name of its logical cluster.
    pub cluster: String,
    pub name: String,
}

pub struct BoundResource {
    group: String,
    resource: String,
    /// kcp stores it in the consumer. If not, it may be virtual; only the export tells.
    pub is_stored: bool,
    pub schema: String,
    pub identity_hash: String,
}

impl Bindings {
    /// The finished binding to `export`.
    pub fn to(&self, export: &Export) -> Option<&Arc<Binding>> {
        self.0.values().find(|binding| binding.is_bound && binding.export == *export)
    }

    /// The binding from which the workspace has this type. kcp goes by the list alone, whatever the phase.
    pub fn serving(&self, group: &str, resource: &str) -> Option<(&Binding, &BoundResource)> {
        let found =
            self.0.values().filter_map(|binding| Some((&**binding, binding.resource(group, resource)?)));
        found.min_by_key(|(_, bound)| bound.is_stored)
    }
}

impl Binding {
    pub fn resource(&self, group: &str, resource: &str) -> Option<&BoundResource> {
        self.resources.iter().find(|bound| bound.resource == resource && bound.group == group)
    }

    /// The export's workspace comes from the status, which tenants cannot write.
    fn read(object: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let status = &object["status"];
        let resources =
            status["boundResources"].as_array().into_iter().flatten().map(|bound| BoundResource {
                group: text(&bound["group"]),
                resource: text(&bound["resource"]),
                is_stored: bound["storageVersions"].as_array().is_some_and(|versions| !versions.is_empty()),
                schema: text(&bound["schema"]["UID"]),
                identity_hash: text(&bound["schema"]["identityHash"]),
            });
        Self {
            export: Export {
                cluster: text(&status["apiExportClusterName"]),
                name: text(&object["spec"]["reference"]["export"]["name"]),
            },
            is_bound: status["phase"] == "Bound",
            resources: resources.collect(),
        }
    }
}

impl Contents for Bindings {
    const FORMAT: Format = Format::Object;

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed> {
        let binding = Binding::read(&serde_json::from_slice(object)?);
        Arc::make_mut(&mut self.0).insert(name.into(), Arc::new(binding));
        Ok(())
    }

    fn remove(&mut self, name: &str) {
        Arc::make_mut(&mut self.0).remove(name);
    }

    fn len(&self) -> usize {
        self.0.len()
    }
}
