//! Decides which of the source's objects a consumer sees under a namespace and a name. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use crate::{
    api::{
        Status,
        fields::FieldSelector,
        labels::Selector,
        request::{Resource, Verb},
    },
    replica::{Replica, merge::NamespaceScope, options::Options, source::SourceObject},
    rewrite::{Malformed, is_tracking_label, pruned},
};

const SERVICE_ACCOUNT_TOKEN: &str = "kubernetes.io/service-account-token";

pub struct Projection {
    /// In the order of the config, in which the first that shows an object wins.
    pub replicas: Vec<Arc<Replica>>,
    /// The consumer's logical cluster name.
    pub cluster: String,
    /// The caller's selectors. A get has none.
    pub labels: Option<Selector>,
    pub fields: FieldSelector,
    /// The name in the URL.
    name: Option<String>,
    /// Whether the source's selector already decides which objects the replicas select.
    is_preselected: bool,
}

/// An object of the source, and the position of the replica that shows it.
#[derive(Clone)]
pub struct Shown {
    pub object: Arc<SourceObject>,
    pub replica: usize,
}

impl Projection {
    pub fn new(
        replicas: Vec<Arc<Replica>>,
        cluster: &str,
        resource: &Resource,
        options: &Options,
    ) -> Result<Self, Status> {
        let [labels, fields] = [&options.label_selector, &options.field_selector]
            .map(|selector| selector.as_deref().filter(|_| resource.verb != Verb::Get));
        let fields = fields.unwrap_or_default();
        let invalid =
            || Status::bad_request(format!("{fields:?} is not a field selector such as metadata.name=a"));
        Ok(Self {
            is_preselected: matches!(&replicas[..], [only] if only.spec.consumer_label.is_none()),
            replicas,
            cluster: cluster.to_owned(),
            labels: labels.map(str::parse).transpose().map_err(Status::bad_request)?,
            fields: FieldSelector::parse(fields).ok_or_else(invalid)?,
            name: resource.name.clone(),
        })
    }

    /// The only name that the caller asks for, if there is one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref().or(self.fields.name())
    }

    /// The replicas' `fromNamespace`s.
    pub fn source_namespaces(&self) -> BTreeSet<&str> {
        self.replicas.iter().filter_map(|replica| replica.spec.from_namespace.as_deref()).collect()
    }

    /// Whether any replica shows objects in the namespace that they have in the source.
    pub fn shows_in_place(&self) -> bool {
        self.replicas.iter().any(|replica| replica.spec.from_namespace.is_none())
    }

    /// Whether the object would show in `scope`, given the right namespaces and no object that wins over it.
    pub fn may_show(&self, object: &SourceObject, scope: &NamespaceScope) -> Result<bool, Malformed> {
        let namespace = object.namespace();
        let is_in_scope = !matches!(scope, NamespaceScope::Namespace(only) if Some(&**only) != namespace);
        for replica in self.replicas.iter().filter(|_| self.name().is_none_or(|name| name == object.name())) {
            let is_in_reach = match &replica.spec.from_namespace {
                Some(from) => Some(&**from) == namespace,
                None => is_in_scope && replica.spec.shows_in(namespace),
            };
            if is_in_reach && self.selects(replica, object)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What the caller gets under one name in `namespace`, if the consumer has that namespace and no object of its
    /// own there. Given a replica's `fromNamespace`, `stored` returns the source's object of that name.
    pub fn find<'a>(
        &self,
        namespace: Option<&str>,
        stored: impl Fn(Option<&str>) -> Option<&'a Arc<SourceObject>>,
    ) -> Result<Option<Shown>, Malformed> {
        for (index, replica) in self.replicas.iter().enumerate() {
            if replica.spec.shows_in(namespace)
                && let Some(object) = stored(replica.spec.from_namespace.as_deref())
                && self.selects(replica, object)?
            {
                let is_asked_for = self.is_asked_for(replica, object, namespace)?;
                return Ok(is_asked_for.then(|| Shown { object: object.clone(), replica: index }));
            }
        }
        Ok(None)
    }

    /// Whether the two have one UID in the consumer, so that a change from one to the other is a modification.
    pub fn is_same_object(&self, a: &Shown, b: &Shown) -> bool {
        self.replicas[a.replica].spec.from_namespace == self.replicas[b.replica].spec.from_namespace
    }

    /// Whether the consumer can tell the two apart by nothing but their versions.
    pub fn looks_the_same(&self, a: &Shown, b: &Shown) -> Result<bool, Malformed> {
        match &self.replicas[a.replica].keep {
            _ if a.replica != b.replica => Ok(false),
            _ if Arc::ptr_eq(&a.object, &b.object) => Ok(true),
            Some(keep) => {
                Ok(keep.trim(a.object.template.object())? == keep.trim(b.object.template.object())?)
            }
            None => Ok(false),
        }
    }

    fn selects(&self, replica: &Replica, object: &SourceObject) -> Result<bool, Malformed> {
        if replica.spec.withholds_tokens()
            && pruned(object.template.object())?["type"] == SERVICE_ACCOUNT_TOKEN
        {
            return Ok(false);
        }
        if self.is_preselected {
            return Ok(true);
        }
        let labels = object.labels()?;
        Ok(replica.is_for(&self.cluster, |key| labels.get(key)) && replica.selects(|key| labels.get(key)))
    }

    /// The caller's selectors see only what the caller sees, or they could find out a hidden value.
    fn is_asked_for(
        &self,
        replica: &Replica,
        object: &SourceObject,
        namespace: Option<&str>,
    ) -> Result<bool, Malformed> {
        let is_kept =
            |path: &[&str]| replica.keep.as_ref().is_none_or(|keep| keep.covers(path.iter().copied()));
        if let Some(selector) = &self.labels {
            let labels = object.labels()?;
            let is_shown = |key: &str| {
                is_kept(&["metadata", "labels", key])
                    && (replica.spec.keep_bookkeeping || !is_tracking_label(key))
            };
            if !selector.matches(|key| labels.get(key).filter(|_| is_shown(key))) {
                return Ok(false);
            }
        }
        let field = |field: &str| {
            let path: Vec<&str> = field.split('.').collect();
            let whole = pruned(object.template.object()).ok().filter(|_| is_kept(&path)).unwrap_or_default();
            match path.iter().fold(&whole, |value, key| &value[key]) {
                Value::String(text) => text.clone(),
                value @ (Value::Number(_) | Value::Bool(_)) => value.to_string(),
                _ => String::new(),
            }
        };
        Ok(self.fields.matches(namespace.unwrap_or_default(), object.name(), field))
    }
}
