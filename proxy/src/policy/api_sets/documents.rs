//! Removes hidden APIs from each form of discovery document. No I/O.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{ApiSet, openapi};
use crate::api::request::Document;

/// The group versions that a document lists without listing their resources.
pub fn group_versions(own: &Value, document: &Document) -> Vec<(String, String)> {
    let of_group = |group: &Value| -> Vec<_> {
        items(&group["versions"])
            .map(|version| (text(&group["name"]).into(), version_name(version).into()))
            .collect()
    };
    match document {
        Document::Core | Document::Group { .. } => of_group(own),
        Document::Groups => items(&own["groups"]).flat_map(of_group).collect(),
        Document::OpenApiIndex => {
            let paths =
                own["paths"].as_object().into_iter().flatten().filter_map(|(path, _)| index_entry(path));
            paths.filter_map(|(group, version)| Some((group.into(), version?.into()))).collect()
        }
        Document::OpenApi { group, version } => vec![(group.clone(), version.clone())],
        _ => Vec::new(),
    }
}

/// Removes hidden APIs, and returns false if the document should be a 404. `emptied` has the group versions
/// whose resources are all hidden.
pub(super) fn prune(
    own: &mut Value,
    document: &Document,
    set: &ApiSet<'_>,
    emptied: &HashSet<(String, String)>,
) -> bool {
    let is_left = |group: &str, version: &str| !emptied.contains(&(group.into(), version.into()));
    let prune_group = |group: &mut Value| {
        let name = text(&group["name"]).to_owned();
        let remains = retain(group, "versions", |version| is_left(&name, version_name(version)));
        if group.get("preferredVersion").is_some_and(|version| !is_left(&name, version_name(version))) {
            group["preferredVersion"] = group["versions"][0].clone();
        }
        remains
    };
    match document {
        Document::Core | Document::Groups if own["kind"] == "APIGroupDiscoveryList" => {
            retain(own, "items", |group| {
                let name = text(&group["metadata"]["name"]).to_owned();
                let is_shown = |entry: &mut Value| !set.hides(&name, text(&entry["resource"]));
                !set.hides_all_of(&name)
                    && retain(group, "versions", |version| retain(version, "resources", is_shown))
            });
        }
        Document::Core => _ = prune_group(own),
        Document::Groups => _ = retain(own, "groups", prune_group),
        Document::Group { .. } => return prune_group(own),
        Document::Resources { group, .. } => {
            return !set.hides_all_of(group) && prune_resources(own, group, set);
        }
        Document::OpenApiIndex => {
            let listed = group_versions(own, document);
            let Some(paths) = own["paths"].as_object_mut() else { return true };
            paths.retain(|path, entry| match index_entry(path) {
                Some((group, Some(version))) if set.hides_some_of(group) => {
                    // Drop the hash from the URL, or clients would keep the cached document after a policy change.
                    *entry = json!({"serverRelativeURL": format!("/openapi/v3/{path}")});
                    is_left(group, version)
                }
                Some((group, None)) if set.hides_some_of(group) => {
                    listed.iter().any(|(name, version)| name == group && is_left(group, version))
                }
                _ => true,
            });
        }
        Document::OpenApi { group, version } if !is_left(group, version) => return false,
        Document::OpenApiGroup { group } => return !set.hides_all_of(group),
        Document::OpenApi { .. } | Document::OpenApiV2 => openapi::prune(own, set),
    }
    true
}

/// Removes the hidden resources from an APIResourceList, and returns whether any resource is left.
pub(super) fn prune_resources(list: &mut Value, group: &str, set: &ApiSet<'_>) -> bool {
    retain(list, "resources", |entry| {
        !set.hides(group, text(&entry["name"]).split('/').next().unwrap_or_default())
    })
}

/// Filters the array `parent[key]`. Returns false if that removed its last entry.
fn retain(parent: &mut Value, key: &str, is_kept: impl FnMut(&mut Value) -> bool) -> bool {
    let Some(entries) =
        parent.get_mut(key).and_then(Value::as_array_mut).filter(|entries| !entries.is_empty())
    else {
        return true;
    };
    entries.retain_mut(is_kept);
    !entries.is_empty()
}

fn index_entry(path: &str) -> Option<(&str, Option<&str>)> {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["api", version] => Some(("", Some(version))),
        ["apis", group] => Some((group, None)),
        ["apis", group, version] => Some((group, Some(version))),
        _ => None,
    }
}

/// The name of a version entry, which is a string in `/api` and an object elsewhere.
fn version_name(version: &Value) -> &str {
    version.as_str().unwrap_or(text(&version["version"]))
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
