//! The steps of `vwproxy why` that decide which objects a workspace sees. The verdict is that of a real read.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};

use super::{Explanation, Failure, Remaining, own::OwnObject};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        query::{Query, name_selector},
        request::{Resource, Verb},
    },
    exchange::open,
    replica::{
        Freshness, Replica, Replicas, SourceError,
        consumers::Matches,
        options::Options,
        read::Read,
        source::{ListParams, REPLICA_ANNOTATION},
        view::ViewRead,
    },
    rewrite::{ListPart, ListSplitter, pruned},
    upstream::{Chunks, Error, Reader},
    workspace::{BindingWatch, Workspace},
};

const FORMAT: Format = Format::Metadata { version: "v1" };
const MAX_OBJECTS: usize = 100_000;
const MAX_NAMED: usize = 5;

impl Replicas {
    /// Returns what the workspace sees.
    pub async fn explain_read(
        &self,
        matches: Matches,
        resource: &Resource,
        explanation: &mut Explanation,
    ) -> Result<String, Failure> {
        let own = OwnObject::find(&matches, resource).await;
        if own.wins() {
            return Ok("the workspace's own object, which hides any replica of that name".into());
        }
        own.amend(self.explain_replicas(matches, resource, explanation).await)
    }

    async fn explain_replicas(
        &self,
        mut matches: Matches,
        resource: &Resource,
        explanation: &mut Explanation,
    ) -> Result<String, Failure> {
        let (consumer, replicas) = (matches.consumer.clone(), matches.replicas());
        let mut stored = Vec::new();
        for matched in &mut matches.replicas {
            let found = self
                .stored_objects(&matched.replica, &consumer, matched.binding.as_deref_mut(), resource)
                .await;
            stored.push((matched.replica.spec.name.clone(), found.map_err(Failure::unchecked("source"))?));
        }
        let stored_for = |replica: &Replica| {
            stored
                .iter()
                .filter(|(name, _)| *name == replica.spec.name)
                .flat_map(|it| &it.1)
                .collect::<Vec<_>>()
        };
        let selected_by = |replica: &Replica| {
            let mut objects = stored_for(replica);
            objects.retain(|it| {
                replica.selects(|key| it["labels"][key].as_str())
                    && replica.is_for(&consumer.name, |key| it["labels"][key].as_str())
            });
            objects
        };
        let mut remaining = Remaining { replicas: replicas.iter().collect() };
        remaining
            .check("source", explanation, async |it| Ok(explain_source(it, resource, stored_for(it).len())))
            .await?;
        let labels =
            async |it: &Replica| Ok(explain_labels(it, &consumer, &stored_for(it), selected_by(it).len()));
        if let Err(failure) = remaining.check("labels", explanation, labels).await {
            let object = stored.iter().flat_map(|it| &it.1).next().filter(|_| resource.name.is_some());
            let fix = object
                .and_then(|it| fix_without_sharing_more(&it["labels"], &replicas, &consumer, explanation));
            return Err(Failure { fix: fix.unwrap_or(failure.fix), ..failure });
        }
        let namespaces =
            async |it: &Replica| self.explain_namespaces(it, &consumer, resource, &selected_by(it)).await;
        remaining.check("namespace", explanation, namespaces).await?;

        let list = Resource { verb: Verb::List, name: None, ..resource.clone() };
        let options =
            Options { field_selector: resource.name.as_deref().map(name_selector), ..Options::plain(FORMAT) };
        let seen = async { Ok(metadata_in(open(self.list(matches, list, options).await?).1).await?) };
        let seen = seen.await.map_err(Failure::unchecked("read"))?;
        let by: BTreeSet<_> =
            seen.iter().filter_map(|it| it["annotations"][REPLICA_ANNOTATION].as_str()).collect();
        let is_trimmed = replicas.iter().any(|it| it.keep.is_some() && by.contains(&*it.spec.name));
        let from = format!(
            "from the replica{} {}{}",
            if by.len() > 1 { "s" } else { "" },
            some_of(by.iter().copied()),
            if is_trimmed { ", with only the fields that keep lists" } else { "" }
        );
        match (seen.len(), &resource.name) {
            (0, _) => Err(Failure::new(
                "read",
                "a read gives nothing, although each check has passed",
                "ask again, in case something has just changed",
            )),
            (_, Some(name)) => Ok(format!("{name}, {from}")),
            (count, None) => Ok(format!("{}, {from}", objects(count))),
        }
    }

    /// A list as a request makes it, without the consumer's own objects.
    async fn list(
        &self,
        mut matches: Matches,
        resource: Resource,
        options: Options,
    ) -> Result<Response, Status> {
        if matches.is_view() {
            return ViewRead::open(self, matches, resource, options, None).await?.get_or_list().await;
        }
        let matched = matches.replicas.pop().ok_or_else(Status::no_such_resource)?;
        Read::of_replica(&self.sources, None, matched, matches.consumer, resource, options)
            .await?
            .list()
            .await
    }

    /// The metadata of the source's objects that the request could mean, whatever their labels.
    async fn stored_objects(
        &self,
        replica: &Replica,
        consumer: &Arc<Workspace>,
        binding: Option<&mut BindingWatch>,
        resource: &Resource,
    ) -> Result<Vec<Value>, Status> {
        let failed = |error: SourceError| error.to_status(replica);
        let source = self.sources.info(replica, Freshness::Cached).await.map_err(failed)?;
        let (origin, _) = self.sources.origin(replica, &source, consumer, binding).await.map_err(failed)?;
        let only_read = replica.reads.namespaces.as_ref().and_then(|all| all.first());
        let namespace = replica.spec.from_namespace.as_ref().or(resource.namespace.as_ref()).or(only_read);
        let name = resource.name.as_deref().map(name_selector);
        let params = ListParams {
            resource,
            namespace: namespace.map(String::as_str),
            label_selector: None,
            field_selector: name.as_deref(),
            format: FORMAT,
            include_object: false,
            options: Query::default(),
        };
        let listed = async { metadata_in(origin.list(&params).await?).await };
        listed.await.map_err(|error| failed(SourceError::unavailable(error)))
    }

    async fn explain_namespaces(
        &self,
        replica: &Replica,
        consumer: &Arc<Workspace>,
        resource: &Resource,
        selected: &[&Value],
    ) -> Result<Result<String, [String; 2]>, Status> {
        let stored_in: BTreeSet<&str> =
            selected.iter().filter_map(|it| it["namespace"].as_str()).filter(|it| !it.is_empty()).collect();
        if stored_in.is_empty() {
            return Ok(Ok("the type is cluster-scoped".into()));
        }
        let existing = self.services.workspaces.trackers.follow(consumer, true).await?.current()?;
        let mut needed = match (&resource.namespace, &replica.spec.from_namespace, &replica.spec.namespaces) {
            (Some(name), ..) => BTreeSet::from([name.as_str()]),
            (None, Some(_), Some(names)) => names.iter().map(String::as_str).collect(),
            (None, Some(_), None) => existing.names().collect(),
            (None, None, _) => stored_in,
        };
        needed.retain(|name| replica.spec.shows_in(Some(name)));
        let (has, lacks): (Vec<&str>, Vec<&str>) =
            needed.into_iter().partition(|name| existing.contains(name));
        Ok(match (has.is_empty(), lacks.first()) {
            (false, None) => Ok(format!("the workspace has the namespace {}", some_of(has))),
            (false, Some(_)) => {
                Ok(format!("the workspace has the namespace {}, and lacks {}", some_of(has), some_of(lacks)))
            }
            (true, Some(first)) => Err([
                format!("the workspace has no namespace {}", some_of(lacks.clone())),
                format!("in {consumer}, run kubectl create namespace {first}"),
            ]),
            (true, None) => Err([
                "no object is in a namespace where it may show".into(),
                format!("check namespaces of {}", replica.spec.name),
            ]),
        })
    }
}

fn explain_source(replica: &Replica, resource: &Resource, count: usize) -> Result<String, [String; 2]> {
    let namespace = replica.spec.from_namespace.as_ref().or(resource.namespace.as_ref());
    let (source, within) =
        (&replica.spec.source, namespace.map(|it| format!(" in the namespace {it}")).unwrap_or_default());
    match (count, &resource.name) {
        (0, name) => Err([
            format!(
                "{source} has no {}{within}",
                name.as_ref().map_or("objects".into(), |it| format!("object {it}"))
            ),
            format!("check the name and the namespace, or create it in {source}"),
        ]),
        (_, Some(name)) => Ok(format!("{source} has {name}{within}")),
        (count, None) => Ok(format!("{source} has {}{within}", objects(count))),
    }
}

fn explain_labels(
    replica: &Replica,
    consumer: &Workspace,
    stored: &[&Value],
    selected: usize,
) -> Result<String, [String; 2]> {
    let spec = &replica.spec;
    let for_consumer = spec.consumer_label.as_ref().map(|key| format!("{key}={}", consumer.name));
    let needed = spec.label_selector.iter().cloned().chain(for_consumer).collect::<Vec<_>>().join(",");
    let audience = if spec.consumer_label.is_some() {
        ""
    } else {
        ", which shares it with all of that replica's consumers"
    };
    let fix = format!(
        "correct the selector of {}, or in {} label the object so that it matches {needed}{audience}",
        spec.name, spec.source
    );
    match (selected, stored) {
        _ if needed.is_empty() => Ok(format!("{} needs no label", spec.name)),
        (0, [only]) => {
            let labels = only["labels"].as_object().into_iter().flatten();
            let labels: Vec<_> =
                labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default())).collect();
            Err([format!("it needs {needed}, and the object's labels are {{{}}}", labels.join(",")), fix])
        }
        (0, _) => Err([format!("no object matches {needed}"), fix]),
        (_, [_]) => Ok(format!("the object matches {needed}")),
        (count, _) => Ok(format!("{needed} matches {}", objects(count))),
    }
}

/// The fix for an object with these labels that a replica already shares with other workspaces. Giving it the
/// labels of another replica could show it to every tenant.
fn fix_without_sharing_more(
    labels: &Value,
    replicas: &[Arc<Replica>],
    consumer: &Workspace,
    explanation: &Explanation,
) -> Option<String> {
    let label = |key: &str| labels[key].as_str();
    let offered = replicas.iter().filter(|it| it.selects(label)).find_map(|it| {
        let key = it.spec.consumer_label.as_ref()?;
        Some(format!(
            "the object is for the logical cluster {}; to move it here, label it {key}={}",
            label(key)?,
            consumer.name
        ))
    });
    let would_show = |it: &Replica| {
        it.spec.source == replicas[0].spec.source && it.selects(label) && it.is_for(&consumer.name, label)
    };
    offered
        .or_else(|| explanation.ruled_out.iter().find(|(it, _)| would_show(it)).map(|(_, fix)| fix.clone()))
}

/// The namespace, the labels and the replica of each object in a list.
async fn metadata_in(list: Chunks) -> Result<Vec<Value>, Error> {
    let (mut list, mut all) = (Reader::<ListSplitter>::new(list), Vec::new());
    while let Some(parts) = list.next().await? {
        for part in parts {
            let ListPart::Item { raw, .. } = part else { continue };
            let metadata = pruned(&raw)?["metadata"].take();
            let annotations = json!({REPLICA_ANNOTATION: metadata["annotations"][REPLICA_ANNOTATION]});
            all.push(json!({"namespace": metadata["namespace"], "labels": metadata["labels"], "annotations": annotations}));
        }
        if all.len() > MAX_OBJECTS {
            return Err(Error::Broken(format!(
                "there are over {MAX_OBJECTS} objects; ask about one namespace or object"
            )));
        }
    }
    Ok(all)
}

fn objects(count: usize) -> String {
    format!("{count} object{}", if count == 1 { "" } else { "s" })
}

/// The first few distinct names.
fn some_of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: BTreeSet<&str> = names.into_iter().collect();
    let first = names.iter().copied().take(MAX_NAMED).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(MAX_NAMED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
