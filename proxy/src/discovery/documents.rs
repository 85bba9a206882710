//! Puts one replica into each form of discovery document. No I/O.

use serde_json::{Value, json};

use super::{Offer, array_at, object_at};
use crate::{
    api::{api_version, group_version_path, request::Document},
    catalog::Version,
};

/// Without `delete`, the namespace controller and the garbage collector leave the type alone.
const VERBS: [&str; 3] = ["get", "list", "watch"];

pub fn merge(own: &mut Value, document: &Document, offer: &Offer) {
    let group = offer.replica.config.group.as_str();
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
        Document::Core | Document::OpenApi { .. } => {}
    }
}

fn group_versions(entry: &mut Value, offer: &Offer) {
    let versions = array_at(entry, "versions");
    for Version { name, .. } in &offer.served.versions {
        let version =
            json!({"groupVersion": api_version(&offer.replica.config.group, name), "version": name});
        find_or_add(versions, |version| version["version"] == *name, version);
    }
    if entry["preferredVersion"].is_null() {
        entry["preferredVersion"] = entry["versions"][0].clone();
    }
}

fn resources(own: &mut Value, version: &str, offer: &Offer) {
    let config = &offer.replica.config;
    let served = offer.served.version(version);
    if own.is_null() {
        if served.is_none() {
            return;
        }
        *own = json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": api_version(&config.group, version)});
    }
    let entries = array_at(own, "resources");
    let is_same = |entry: &Value| {
        entry["name"].as_str().and_then(|name| name.split('/').next()) == Some(&config.resource)
    };
    if make_room(entries, is_same, offer)
        && let Some(served) = served
    {
        entries.push(read_only(&served.resource, &VERBS));
        entries.extend(served.status.iter().map(|status| read_only(status, &["get"])));
    }
}

fn read_only(entry: &Value, verbs: &[&str]) -> Value {
    let mut entry = entry.as_object().cloned().unwrap_or_default();
    // The consumer stores nothing, so it has nothing to migrate.
    entry.shift_remove("storageVersionHash");
    entry.insert("verbs".into(), verbs.into());
    entry.into()
}

fn aggregated(own: &mut Value, offer: &Offer) {
    let config = &offer.replica.config;
    let is_group = |item: &Value| item["metadata"]["name"].as_str().unwrap_or_default() == config.group;
    let group = find_or_add(array_at(own, "items"), is_group, json!({"metadata": {"name": config.group}}));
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
        if make_room(entries, |entry| entry["resource"] == config.resource, offer)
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

fn aggregated_resource(served: &Version, offer: &Offer) -> Value {
    let config = &offer.replica.config;
    let kind = json!({"group": config.group, "version": served.name, "kind": served.kind()});
    let mut entry = json!({
        "resource": config.resource,
        "responseKind": kind,
        "scope": if offer.served.namespaced { "Namespaced" } else { "Cluster" },
        "singularResource": served.resource["singularName"].as_str().unwrap_or_default(),
        "verbs": VERBS,
    });
    for key in ["shortNames", "categories"].into_iter().filter(|key| served.resource[key].is_array()) {
        entry[key] = served.resource[key].clone();
    }
    if served.status.is_some() {
        entry["subresources"] = json!([{"subresource": "status", "responseKind": kind, "verbs": ["get"]}]);
    }
    entry
}

/// Whether the replica's entry may go in. The consumer's own stays, unless the replica replaces it.
fn make_room(entries: &mut Vec<Value>, is_same: impl Fn(&Value) -> bool, offer: &Offer) -> bool {
    if offer.replica.config.replaces() {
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
