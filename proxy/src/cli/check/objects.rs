//! Warns of a replica that shows nothing, or other things than its author would expect.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{
    api::{collection_path, names::is_workspace, query::Query},
    checker::Checker,
    replica::{Replica, SourceInfo},
    workspace::ResourceType,
};

/// The objects whose `consumerLabel` is looked up.
const SAMPLE: usize = 20;

impl Checker {
    /// Looks for an object that the replica selects, and for the fields in `keep`.
    pub(super) async fn shared_objects(&mut self, replica: &Replica, source: &SourceInfo, key: &str) {
        let spec = &replica.spec;
        let fields = spec.keep.iter().flatten().enumerate();
        let fields = fields
            .map(|(index, path)| (format!("{key}.keep[{index}]"), path.iter().map(String::as_str).collect()));
        if spec.keep.is_some() {
            self.expect_fields(
                std::slice::from_ref(&source.workspace.name),
                &spec.group,
                &[&spec.resource],
                fields,
            )
            .await;
        }
        let keeps_type = replica.keep.as_ref().is_none_or(|keep| keep.covers(["type"]));
        if replica.resource() == "secrets" && !keeps_type {
            self.warn(
                &format!("{key}.keep"),
                "leaves out a Secret's type, which a pull Secret needs; add [type]",
            );
        }
        let keys = [
            ("labelSelector", &spec.label_selector),
            ("consumerLabel", &spec.consumer_label),
            ("fromNamespace", &spec.from_namespace),
        ];
        let Some((selecting_key, _)) = keys.iter().find(|(_, value)| value.is_some()) else { return };
        let selector = replica.reads.selector.as_ref().map(|selector| selector.as_str());
        let query =
            Query::default().with("limit", SAMPLE).with("labelSelector", selector.unwrap_or_default());
        let namespaces = replica.reads.namespaces.as_ref();
        for namespace in namespaces.map_or(vec![None], |all| all.iter().map(|it| Some(it.as_str())).collect())
        {
            let path =
                collection_path(&spec.group, &source.served.versions[0].name, namespace, &spec.resource);
            let list = source
                .workspace
                .backend
                .own
                .get_object(&source.workspace.url(&format!("{path}{query}")))
                .await;
            // With a slice as its source, the proxy need not be allowed this list.
            let Ok(list) = list else { return };
            if !is_empty(&list) {
                return self.consumer_labels(replica, &list, key).await;
            }
        }
        let matching = selector.map(|it| format!(" that matches {it}")).unwrap_or_default();
        let within =
            namespaces.map(|all| format!(" in the namespace {}", all.join(" or "))).unwrap_or_default();
        let message =
            format!("{} has no object{matching}{within}, so the replica shows nothing now", spec.source);
        self.warn(&format!("{key}.{selecting_key}"), message);
    }

    /// Warns of a value that names no workspace, such as a workspace's name in place of its logical cluster name.
    async fn consumer_labels(&mut self, replica: &Replica, list: &Value, key: &str) {
        let Some(label) = &replica.spec.consumer_label else { return };
        let objects = list["items"].as_array().into_iter().flatten();
        let values: BTreeSet<_> = objects.filter_map(|it| it["metadata"]["labels"][label].as_str()).collect();
        for value in values {
            if !is_workspace(value) || self.workspaces.resolve(value).await.is_err() {
                let message = format!(
                    "an object has {label}={value}, and no workspace was found with that logical cluster name"
                );
                self.warn(&format!("{key}.consumerLabel"), message);
            }
        }
    }

    /// Warns if the replica takes the place of objects that these consumers can have themselves.
    pub(super) async fn hidden_objects(&mut self, replica: &Replica, consumers: &[String], key: &str) {
        let spec = &replica.spec;
        let mut hidden_in = Vec::new();
        for path in consumers.iter().filter(|_| !spec.merge && !spec.yields()) {
            if let Ok(consumer) = self.workspaces.resolve(path).await
                && let Ok(Some(_)) = ResourceType::discover(&consumer, &spec.group, &spec.resource).await
            {
                hidden_in.push(path);
            }
        }
        let Some((first, others)) = hidden_in.split_first() else { return };
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        let (at, within) = match &spec.namespaces {
            Some(names) => ("namespaces", format!(" in the namespace {}", names.join(" and "))),
            None => ("shadow", String::new()),
        };
        let message = format!(
            "the replica hides the own {} of {first}{others}{within}; merge: true shows both",
            replica.resource()
        );
        self.warn(&format!("{key}.{at}"), message);
    }
}

fn is_empty(list: &Value) -> bool {
    list["items"].as_array().is_none_or(Vec::is_empty)
        && list["metadata"]["continue"].as_str().is_none_or(str::is_empty)
}
