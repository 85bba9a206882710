//! A workspace's APIBindings, cut down to what routing needs. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{
    api::accept::Format,
    digest,
    rewrite::{Malformed, pruned},
    upstream::reflector::Contents,
};

/// The start of an annotation with which a consumer asks for a Share of ConfigMaps or Secrets.
pub const SHARE_ANNOTATION: &str = "sharing.vwproxy.io/";
/// Those annotations of one binding count up to this size together.
const MAX_ASKED_BYTES: usize = 16 << 10;

#[derive(Clone, Default)]
pub struct Bindings(Arc<BTreeMap<Box<str>, Arc<Binding>>>);

pub struct Binding {
    pub export: Export,
    is_bound: bool,
    /// A digest of the binding's name and resourceVersion.
    version: u64,
    resources: Vec<BoundResource>,
    /// Its `creationTimestamp`, which sorts as text.
    pub created: Box<str>,
    /// The annotations with which the consumer asks for Shares, as each Share's name and the value.
    asked_for: Vec<(Box<str>, Box<str>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Export {
    /// The name of the export's logical cluster.
    pub cluster: String,
    pub name: String,
}

pub struct BoundResource {
    group: String,
    resource: String,
    /// Whether kcp stores the objects in the consumer. If not, only the APIExport tells whether the type is virtual.
    pub is_stored: bool,
    pub schema: String,
    pub identity_hash: String,
}

impl Bindings {
    /// The binding to `export`, if its phase is `Bound`.
    pub fn bound_to(&self, export: &Export) -> Option<&Arc<Binding>> {
        self.0.values().find(|binding| binding.is_bound && binding.export == *export)
    }

    pub fn all_bound(&self) -> impl Iterator<Item = &Arc<Binding>> {
        self.0.values().filter(|binding| binding.is_bound)
    }

    /// Whether there is a binding to `export`, in any phase.
    pub fn has_export(&self, export: &Export) -> bool {
        self.0.values().any(|binding| binding.export == *export)
    }

    pub fn has_export_named(&self, export_name: &str) -> bool {
        self.0.values().any(|binding| binding.export.name == export_name)
    }

    /// A digest that changes whenever any binding does.
    pub fn version(&self) -> u64 {
        self.0.values().fold(0, |sum, binding| sum.wrapping_add(binding.version))
    }

    /// The binding from which the workspace has this type. kcp serves `boundResources` in every phase.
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

    /// The value of the annotation that asks for this Share.
    pub fn asks_for(&self, share: &str) -> Option<&str> {
        self.asked_for.iter().find(|(name, _)| **name == *share).map(|(_, value)| &**value)
    }

    /// Each Share's name, and the value of its annotation.
    pub fn asked_for(&self) -> impl Iterator<Item = (&str, &str)> {
        self.asked_for.iter().map(|(name, value)| (&**name, &**value))
    }

    /// Parses an APIBinding. The export's cluster is taken from the status, which tenants cannot write.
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
        let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
        let mut bytes = 0;
        let asked_for = annotations
            .filter_map(|(key, value)| Some((key.strip_prefix(SHARE_ANNOTATION)?, value.as_str()?)))
            .take_while(|(name, value)| {
                bytes += SHARE_ANNOTATION.len() + name.len() + value.len();
                bytes <= MAX_ASKED_BYTES
            });
        Self {
            asked_for: asked_for.map(|(name, value)| (name.into(), value.into())).collect(),
            created: text(&object["metadata"]["creationTimestamp"]).into(),
            export: Export {
                cluster: text(&status["apiExportClusterName"]),
                name: text(&object["spec"]["reference"]["export"]["name"]),
            },
            version: digest::short(["name", "resourceVersion"].map(|key| text(&object["metadata"][key]))),
            is_bound: status["phase"] == "Bound",
            resources: resources.collect(),
        }
    }
}

impl Contents for Bindings {
    const FORMAT: Format = Format::Object;

    fn put(&mut self, name: &str, object: &[u8]) -> Result<(), Malformed> {
        let binding = Binding::read(&pruned(object)?);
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

/// The types that a workspace was found to serve without an APIBinding, such as from its own CRDs.
#[derive(Default)]
pub(super) struct Unbound {
    /// `Bindings::version` at the time when the types were found.
    version: u64,
    types: Vec<(String, String)>,
}

impl Unbound {
    const MAX_TYPES: usize = 1_000;

    pub fn contains(&self, bindings: &Bindings, group: &str, resource: &str) -> bool {
        self.version == bindings.version()
            && self.types.iter().any(|known| known.1 == resource && known.0 == group)
    }

    pub fn set(&mut self, bindings: &Bindings, group: &str, resource: &str, is_unbound: bool) {
        let is_current = std::mem::replace(&mut self.version, bindings.version()) == bindings.version();
        self.types.retain(|known| is_current && (known.1 != resource || known.0 != group));
        if is_unbound && self.types.len() < Self::MAX_TYPES {
            self.types.push((group.to_owned(), resource.to_owned()));
        }
    }
}
