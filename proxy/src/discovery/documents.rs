//! Puts one type into each form of discovery document. No I/O.

use serde_json::{Value, json};

use super::{Offer, Verbs, array_at, object_at};
use crate::{
    api::{api_version, group_version_path, request::Document},
    catalog::Version,
};

impl Verbs {
    /// Of the resource, and of its status.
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

pub fn merge(own: &mut Value, document: &Document, offer: &Offer<'_>) {
    let group = offer.group;
    match document {
        Document::Core | Document::Groups if own["kind"] == "APIGroupDiscoveryList" => aggregated(own, offer),
        Document::Groups => {
            let entry =
                find_or_add(array_at(own, "groups"), |entry| entry["name"] == group, json!({"name": group}));
            group_versions(entry, offer);
        }
        Document::Group { .. } => {
            if own.is_null() {
                *own = json!({"kind": "APIGroup", "apiVersion": "v1", "name": group});
            }
            group_versions(own, offer);
        }
        Document::Resources { version, .. } => resources(own, version, offer),
        Document::OpenApiIndex => {
            for version in &offer.served.versions {
                // With no hash, clients revalidate the merged document instead of keeping it for ever.
                let path = group_version_path(group, &version.name);
                object_at(own, "paths")
                    .insert(path[1..].to_owned(), json!({"serverRelativeURL": format!("/openapi/v3{path}")}));
            }
        }
        Document::Core | Document::OpenApiV2 | Document::OpenApiGroup { .. } | Document::OpenApi { .. } => {}
    }
}

fn group_versions(entry: &mut Value, offer: &Offer<'_>) {
    let versions = array_at(entry, "versions");
    for Version { name, .. } in &offer.served.versions {
        let version = json!({"groupVersion": api_version(offer.group, name), "version": name});
        find_or_add(versions, |version| version["version"] == *name, version);
    }
    if entry["preferredVersion"].is_null() {
        entry["preferredVersion"] = entry["versions"][0].clone();
    }
}

fn resources(own: &mut Value, version: &str, offer: &Offer<'_>) {
    let served = offer.served.version(version);
    if own.is_null() {
        if served.is_none() {
            return;
        }
        *own = json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": api_version(offer.group, version)});
    }
    let entries = array_at(own, "resources");
    let is_same = |entry: &Value| {
        entry["name"].as_str().and_then(|name| name.split('/').next()) == Some(offer.resource)
    };
    if make_room(entries, is_same, offer)
        && let Some(served) = served
    {
        let [verbs, status_verbs] = offer.verbs.lists();
        entries.push(with_verbs(&served.resource, verbs));
        entries.extend(served.status.iter().map(|status| with_verbs(status, status_verbs)));
    }
}

fn with_verbs(entry: &Value, verbs: &[&str]) -> Value {
    let mut entry = entry.as_object().cloned().unwrap_or_default();
    // The consumer stores nothing, so it has nothing to migrate.
    entry.shift_remove("storageVersionHash");
    entry.insert("verbs".into(), verbs.into());
    entry.into()
}

fn aggregated(own: &mut Value, offer: &Offer<'_>) {
    let is_group = |item: &Value| item["metadata"]["name"].as_str().unwrap_or_default() == offer.group;
    let group = find_or_add(array_at(own, "items"), is_group, json!({"metadata": {"name": offer.group}}));
    let versions = array_at(group, "versions");
    for Version { name, .. } in &offer.served.versions {
        find_or_add(
            versions,
            |version| version["version"] == *name,
            json!({"version": name, "freshness": "Stale"}),
        );
    }
    for version in versions.iter_mut().filter(|version| version.is_object()) {
        let served = offer.served.version(version["version"].as_str().unwrap_or_default());
        let entries = array_at(version, "resources");
        if make_room(entries, |entry| entry["resource"] == offer.resource, offer)
            && let Some(served) = served
        {
            entries.push(aggregated_resource(served, offer));
            // Clients drop a stale version whole, so one working resource keeps it current.
            if offer.available {
                version["freshness"] = "Current".into();
            }
        }
    }
}

fn aggregated_resource(served: &Version, offer: &Offer<'_>) -> Value {
    let kind = json!({"group": offer.group, "version": served.name, "kind": served.kind()});
    let mut entry = json!({
        "resource": offer.resource,
        "responseKind": kind,
        "scope": if offer.served.namespaced { "Namespaced" } else { "Cluster" },
        "singularResource": served.resource["singularName"].as_str().unwrap_or_default(),
        "verbs": offer.verbs.lists()[0],
    });
    for key in ["shortNames", "categories"].into_iter().filter(|key| served.resource[key].is_array()) {
        entry[key] = served.resource[key].clone();
    }
    if served.status.is_some() {
        entry["subresources"] =
            json!([{"subresource": "status", "responseKind": kind, "verbs": offer.verbs.lists()[1]}]);
    }
    entry
}

/// Whether the offer's entry may go in. The workspace's own stays, unless the offer replaces it.
fn make_room(entries: &mut Vec<Value>, is_same: impl Fn(&Value) -> bool, offer: &Offer<'_>) -> bool {
    if offer.replaces {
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
