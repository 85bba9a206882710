//! The config's replicas, compiled and indexed by resource. No I/O.

use std::{collections::HashMap, sync::Arc};

use smallvec::SmallVec;

use super::observed::Observed;
use crate::{
    api::{
        labels::Selector,
        qualified_resource,
        request::{Document, Resource},
    },
    config::ReplicaSpec,
    digest::{self, Digest},
    workspace::{Destination, Scope},
};

/// The replicas that may take a request. Only a lookup of the workspace can tell which of them does.
pub type Candidates = SmallVec<[Arc<Replica>; 2]>;

pub struct Replica {
    pub spec: ReplicaSpec,
    pub selector: Option<Selector>,
    /// A cache key that is equal for replicas of one type from one source.
    pub source_key: Digest,
    /// A digest of everything that decides what a consumer gets, but not of who the consumers are.
    pub view_key: Digest,
    /// Equal for replicas that can share a copy.
    pub copy_key: Digest,
    pub observed: Observed,
}

#[derive(Default)]
pub struct ReplicaSet {
    pub all: Vec<Arc<Replica>>,
    by_resource: HashMap<String, Vec<Arc<Replica>>, foldhash::fast::RandomState>,
}

impl ReplicaSet {
    /// A replica whose spec is the same as in `previous` keeps its `Arc`.
    pub fn compile(specs: &[ReplicaSpec], previous: &Self) -> Result<Self, String> {
        let previous: HashMap<&str, _> = previous.all.iter().map(|it| (it.spec.name.as_str(), it)).collect();
        let mut set = Self::default();
        for spec in specs {
            let replica = match previous.get(spec.name.as_str()).filter(|it| it.spec == *spec) {
                Some(&unchanged) => unchanged.clone(),
                None => Arc::new(Replica::compile(spec)?),
            };
            set.by_resource.entry(spec.resource.clone()).or_default().push(replica.clone());
            set.all.push(replica);
        }
        Ok(set)
    }

    /// The replicas of this type and namespace, whatever their consumers.
    pub fn claiming(&self, resource: &Resource) -> impl Iterator<Item = &Arc<Replica>> {
        let has_namespace =
            |names: &Vec<String>| resource.namespace.as_ref().is_some_and(|it| names.contains(it));
        let of_resource = self.by_resource.get(&resource.resource).into_iter().flatten();
        of_resource.filter(move |it| {
            it.spec.group == resource.group && it.spec.namespaces.as_ref().is_none_or(has_namespace)
        })
    }

    /// The replicas of this type that have `cache`.
    pub fn cached(&self, resource: &Resource) -> impl Iterator<Item = &Arc<Replica>> {
        let of_resource = self.by_resource.get(&resource.resource).into_iter().flatten();
        of_resource.filter(|it| it.spec.cache && it.spec.group == resource.group)
    }

    pub fn for_resource(&self, resource: &Resource, to: &Destination) -> Candidates {
        self.claiming(resource).filter(|replica| replica.may_serve(to)).cloned().collect()
    }

    pub fn for_document(&self, document: &Document, to: &Destination) -> Candidates {
        let is_described = |group: &str| match document {
            Document::Groups => !group.is_empty(),
            Document::OpenApiGroup { .. } => false,
            _ => document.group().is_none_or(|described| described == group),
        };
        self.all.iter().filter(|it| is_described(&it.spec.group) && it.may_serve(to)).cloned().collect()
    }
}

impl Replica {
    fn compile(spec: &ReplicaSpec) -> Result<Self, String> {
        // Every field is named, so that a new one cannot be left out of the keys by accident.
        let ReplicaSpec {
            name,
            group,
            resource,
            source,
            label_selector,
            namespaced,
            namespaces,
            shadow,
            keep_bookkeeping,
            // A copy changes nothing that a consumer gets.
            cache: _,
            consumers,
        } = spec;
        let of_source = format!("{:?}", (group, resource, source, namespaced, namespaces.is_some()));
        let of_view = format!(
            "{:?}",
            (name, label_selector, namespaces, shadow, keep_bookkeeping, &consumers.bound_to)
        );
        Ok(Self {
            spec: spec.clone(),
            selector: label_selector.as_deref().map(str::parse).transpose()?,
            source_key: digest::of([&of_source]),
            copy_key: digest::of([
                &of_source,
                &format!("{:?}", (label_selector, namespaces, keep_bookkeeping)),
            ]),
            observed: Observed::default(),
            view_key: digest::of([of_source, of_view]),
        })
    }

    pub fn resource(&self) -> String {
        qualified_resource(&self.spec.group, &self.spec.resource)
    }

    /// A source is never its own consumer.
    pub fn is_source(&self, path: &str) -> bool {
        path == self.spec.source.path()
    }

    fn may_serve(&self, to: &Destination) -> bool {
        let is_source = matches!(&to.scope, Scope::Path(path) if self.is_source(path));
        to.consumer().is_some() && !is_source && self.spec.consumers.may_match(to)
    }
}
