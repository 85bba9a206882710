//! Adds one type to each form of discovery document. No I/O.

use serde_json::{Value, json};

use super::{AddedType, Verbs, array_at, object_at};
use crate::{
    api::{api_version, group_version_path, request::Document},
    workspace::Version,
};

impl Verbs {
    /// The verbs of the resource, and those of its `status` subresource.
    fn lists(self) -> [&'static [&'static str]; 2] {
        match self {
            // Without `delete`, the namespace controller and the garbage collector leave the type alone.
            Self::Read => [&["get", "list", "watch"], &["get"]],
            Self::All => [
                &["delete", "deletecollection", "get", "list", "patch", "create", "update", "watch"],
                &["get", "patch", "update"],
            ],
        }
    }
}

pub fn merge(own: &mut Value, document: &Document, added: &AddedType<'_>) {
    let group = added.group;
    match document {
        Document::Core | Document::Groups if own["kind"] == "APIGroupDiscoveryList" => aggregated(own, added),
        Document::Groups => {
            let entry =
                find_or_add(array_at(own, "groups"), |entry| entry["name"] == group, json!({"name": group}));
            group_versions(entry, added);
        }
        Document::Group { .. } => {
            if own.is_null() {
                *own = json!({"kind": "APIGroup", "apiVersion": "v1", "name": group});
            }
            group_versions(own, added);
        }
        Document::Resources { version, .. } => resources(own, version, added),
        Document::OpenApiIndex => {
            for version in &added.served.versions {
                // The URL has no hash, so that clients revalidate the merged document instead of caching it forever.
                let path = group_version_path(group, &version.name);
                object_at(own, "paths")
                    .insert(path[1..].to_owned(), json!({"serverRelativeURL": format!("/openapi/v3{path}")}));
            }
        }
        Document::Core | Document::OpenApiV2 | Document::OpenApiGroup { .. } | Document::OpenApi { .. } => {}
    }
}

fn group_versions(entry: &mut Value, added: &AddedType<'_>) {
    let versions = array_at(entry, "versions");
    for Version { name, .. } in &added.served.versions {
        let version = json!({"groupVersion": api_version(added.group, name), "version": name});
        find_or_add(versions, |version| version["version"] == *name, version);
    }
    if entry["preferredVersion"].is_null() {
        entry["preferredVersion"] = entry["versions"][0].clone();
    }
}

fn resources(own: &mut Value, version: &str, added: &AddedType<'_>) {
    let served = added.served.version(version);
    if own.is_null() {
        if served.is_none() {
            return;
        }
        *own = json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": api_version(added.group, version)});
    }
    let entries = array_at(own, "resources");
    let is_same = |entry: &Value| {
        entry["name"].as_str().and_then(|name| name.split('/').next()) == Some(added.resource)
    };
    if prepare_insert(entries, is_same, added)
        && let Some(served) = served
    {
        let [verbs, status_verbs] = added.verbs.lists();
        entries.push(with_verbs(&served.resource, verbs));
        entries.extend(served.status.iter().map(|status| with_verbs(status, status_verbs)));
    }
}

fn with_verbs(entry: &Value, verbs: &[&str]) -> Value {
    let mut entry = entry.as_object().cloned().unwrap_or_default();
    // The consumer stores no objects of this type, so it has no storage version to migrate.
    entry.shift_remove("storageVersionHash");
    entry.insert("verbs".into(), verbs.into());
    entry.into()
}

fn aggregated(own: &mut Value, added: &AddedType<'_>) {
    let is_group = |item: &Value| item["metadata"]["name"].as_str().unwrap_or_default() == added.group;
    let group = find_or_add(array_at(own, "items"), is_group, json!({"metadata": {"name": added.group}}));
    let versions = array_at(group, "versions");
    for Version { name, .. } in &added.served.versions {
        find_or_add(
            versions,
            |version| version["version"] == *name,
            json!({"version": name, "freshness": "Stale"}),
        );
    }
    for version in versions.iter_mut().filter(|version| version.is_object()) {
        let served = added.served.version(version["version"].as_str().unwrap_or_default());
        let entries = array_at(version, "resources");
        if prepare_insert(entries, |entry| entry["resource"] == added.resource, added)
            && let Some(served) = served
        {
            entries.push(aggregated_resource(served, added));
            // Clients ignore all resources of a stale version, so one available resource marks it current.
            if added.is_available {
                version["freshness"] = "Current".into();
            }
        }
    }
}

fn aggregated_resource(served: &Version, added: &AddedType<'_>) -> Value {
    let kind = json!({"group": added.group, "version": served.name, "kind": served.kind()});
    let mut entry = json!({
        "resource": added.resource,
        "responseKind": kind,
        "scope": if added.served.namespaced { "Namespaced" } else { "Cluster" },
        "singularResource": served.resource["singularName"].as_str().unwrap_or_default(),
        "verbs": added.verbs.lists()[0],
    });
    for key in ["shortNames", "categories"].into_iter().filter(|key| served.resource[key].is_array()) {
        entry[key] = served.resource[key].clone();
    }
    if served.status.is_some() {
        entry["subresources"] =
            json!([{"subresource": "status", "responseKind": kind, "verbs": added.verbs.lists()[1]}]);
    }
    entry
}

/// Removes the workspace's own entry if `added` replaces it. Returns whether the entry of `added` can be inserted.
fn prepare_insert(entries: &mut Vec<Value>, is_same: impl Fn(&Value) -> bool, added: &AddedType<'_>) -> bool {
    if added.replaces {
        entries.retain(|entry| !is_same(entry));
    }
    !entries.iter().any(is_same)
}

fn find_or_add(entries: &mut Vec<Value>, is_it: impl Fn(&Value) -> bool, new: Value) -> &mut Value {
    let index = entries.iter().position(is_it).unwrap_or_else(|| {
        entries.push(new);
        entries.len() - 1
    });
    &mut entries[index]
}
