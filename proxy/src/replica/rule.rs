//! The config's replicas, compiled and indexed by resource. No I/O.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use smallvec::SmallVec;

use super::{observed::Observed, reads::Reads};
use crate::{
    api::{
        labels::Selector,
        qualified_resource,
        request::{Document, Resource, Verb},
    },
    config::{Namespaced, ReplicaSpec},
    digest::{self, Digest},
    rewrite::Keep,
    workspace::{Destination, Scope},
};

/// The replicas that may take a request. Only a lookup of the workspace can tell which of them does.
pub type Candidates = SmallVec<[Arc<Replica>; 2]>;

pub struct Replica {
    pub spec: ReplicaSpec,
    pub selector: Option<Selector>,
    pub keep: Option<Keep>,
    pub reads: Reads,
    /// Set if the config has other replicas of this type and source. It reads the objects of them all, for the
    /// consumers that have several.
    pub combined: Option<Arc<Self>>,
    /// A cache key that is equal for replicas of one type from one source.
    pub source_key: Digest,
    /// A digest of everything that decides what a consumer gets, but not of who the consumers are.
    pub view_key: Digest,
    /// Equal for replicas that can share a copy.
    pub copy_key: Digest,
    pub observed: Arc<Observed>,
}

#[derive(Default)]
pub struct ReplicaSet {
    pub all: Vec<Arc<Replica>>,
    by_resource: HashMap<String, Vec<Arc<Replica>>, foldhash::fast::RandomState>,
}

impl ReplicaSet {
    /// A replica that is the same as in `previous` keeps its `Arc`.
    pub fn compile(specs: &[ReplicaSpec], previous: &Self) -> Result<Self, String> {
        let previous: HashMap<&str, _> = previous.all.iter().map(|it| (it.spec.name.as_str(), it)).collect();
        let source_of = |spec: &ReplicaSpec| format!("{:?}", (&spec.group, &spec.resource, &spec.source));
        let mut by_source = HashMap::<_, Vec<_>>::new();
        specs.iter().for_each(|spec| by_source.entry(source_of(spec)).or_default().push(spec));
        let mut combined = HashMap::new();
        for (source, specs) in by_source.into_iter().filter(|(_, specs)| specs.len() > 1) {
            combined.insert(source, Arc::new(Replica::combine(&specs)?));
        }
        let mut set = Self::default();
        for spec in specs {
            let combined = combined.get(&source_of(spec));
            let copy_of = |combined: Option<&Arc<Replica>>| combined.map(|it| (it.copy_key, it.spec.cache));
            let is_same =
                |it: &Replica| it.spec == *spec && copy_of(it.combined.as_ref()) == copy_of(combined);
            let replica = match previous.get(spec.name.as_str()).filter(|it| is_same(it)) {
                Some(&unchanged) => unchanged.clone(),
                None => Arc::new(Replica::compile(spec.clone(), Reads::of(&[spec])?, combined.cloned())?),
            };
            set.add(replica);
        }
        Ok(set)
    }

    pub fn add(&mut self, replica: Arc<Replica>) {
        self.by_resource.entry(replica.spec.resource.clone()).or_default().push(replica.clone());
        self.all.push(replica);
    }

    /// The replicas of this type and namespace, whatever their consumers.
    pub fn claiming(&self, resource: &Resource) -> impl Iterator<Item = &Arc<Replica>> {
        self.of_type(resource).filter(|it| it.spec.claims(resource.namespace.as_deref()))
    }

    /// The replicas of this type that have copies.
    pub fn cached(&self, resource: &Resource) -> Candidates {
        let mut seen = HashSet::new();
        let all = self.of_type(resource).flat_map(Replica::and_combined);
        all.filter(|it| it.spec.cache && seen.insert(it.copy_key)).cloned().collect()
    }

    pub fn of_type(&self, resource: &Resource) -> impl Iterator<Item = &Arc<Replica>> {
        self.by_resource
            .get(&resource.resource)
            .into_iter()
            .flatten()
            .filter(|it| it.spec.group == resource.group)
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
    fn compile(spec: ReplicaSpec, reads: Reads, combined: Option<Arc<Self>>) -> Result<Self, String> {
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
            merge,
            from_namespace,
            consumer_label,
            keep,
            consumers,
            share,
        } = &spec;
        let of_source =
            format!("{:?}", (group, resource, source, share, namespaced, spec.names_namespaces()));
        let of_selection = (name, label_selector, namespaces, shadow, keep_bookkeeping, &consumers.bound_to);
        let of_view = format!("{:?}", (of_selection, merge, from_namespace, consumer_label, keep));
        Ok(Self {
            selector: label_selector.as_deref().map(str::parse).transpose()?,
            keep: keep.as_ref().map(Keep::new),
            source_key: digest::of([&of_source]),
            copy_key: digest::of([&of_source, &format!("{reads:?}")]),
            view_key: digest::of([of_source, of_view]),
            observed: Arc::default(),
            spec,
            reads,
            combined,
        })
    }

    /// Compiles a replica that adds up with no other.
    pub fn alone(spec: ReplicaSpec) -> Result<Self, String> {
        let reads = Reads::of(&[&spec])?;
        Self::compile(spec, reads, None)
    }

    /// This replica as one consumer gets it: in these namespaces, and perhaps read through `combined`.
    /// It keeps its source and its copy.
    pub fn for_consumer(
        &self,
        namespaces: Option<Vec<String>>,
        combined: Option<Arc<Self>>,
    ) -> Result<Self, String> {
        let own =
            Self::compile(ReplicaSpec { namespaces, ..self.spec.clone() }, self.reads.clone(), combined)?;
        Ok(Self {
            source_key: self.source_key,
            copy_key: self.copy_key,
            observed: self.observed.clone(),
            ..own
        })
    }

    /// Like `combine`, for Shares. The first one's user reads the objects of them all.
    pub fn combine_shares(replicas: &[&Self]) -> Result<Self, String> {
        let specs: Vec<_> = replicas.iter().map(|replica| &replica.spec).collect();
        Ok(Self { observed: replicas[0].observed.clone(), ..Self::combine(&specs)? })
    }

    /// A stand-in that no consumer has, and through which the objects of all of `specs` are read.
    fn combine(specs: &[&ReplicaSpec]) -> Result<Self, String> {
        let spec = ReplicaSpec {
            namespaced: Namespaced::Filter,
            namespaces: None,
            from_namespace: None,
            cache: specs.iter().any(|spec| spec.cache),
            ..specs[0].clone()
        };
        Self::compile(spec, Reads::of(specs)?, None)
    }

    pub fn and_combined(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::once(self).chain(&self.combined)
    }

    /// Whether an object with these labels passes `labelSelector`.
    pub fn selects<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.selector.as_ref().is_none_or(|selector| selector.matches(label))
    }

    /// Whether an object with these labels passes `consumerLabel` in the consumer with this logical cluster name.
    pub fn is_for<'a>(&self, cluster: &str, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.spec.consumer_label.as_ref().is_none_or(|key| label(key) == Some(cluster))
    }

    /// The fields that any of these replicas keeps. `None` if one of them keeps all.
    pub fn kept_by_any<'a>(replicas: impl IntoIterator<Item = &'a Arc<Self>>) -> Option<Keep> {
        let lists: Option<Vec<_>> = replicas.into_iter().map(|it| it.spec.keep.as_ref()).collect();
        Some(Keep::new(lists?.into_iter().flatten()))
    }

    pub fn resource(&self) -> String {
        qualified_resource(&self.spec.group, &self.spec.resource)
    }

    /// A list of the replica's type in all namespaces.
    pub fn collection(&self, version: &str) -> Resource {
        Resource {
            verb: Verb::List,
            group: self.spec.group.clone(),
            version: version.to_owned(),
            namespace: None,
            resource: self.spec.resource.clone(),
            name: None,
            subresource: None,
            ambiguous: false,
        }
    }

    /// A source is never its own consumer.
    pub fn is_source(&self, path: &str) -> bool {
        path == self.spec.source.path()
    }

    pub fn may_serve(&self, to: &Destination) -> bool {
        let is_source = matches!(&to.scope, Scope::Path(path) if self.is_source(path));
        to.consumer().is_some() && !is_source && self.spec.consumers.may_match(to)
    }
}
