//! Copies one resource from a source's OpenAPI v3 document into a consumer's. No I/O.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{AddedType, object_at};
use crate::{api::group_version_path, config::ReplicaSpec};

/// Extracts the resource's read operations and the components that they use. The source's other
/// types are left out, since the consumer must not see them.
pub fn extract(document: &Value, replica: &ReplicaSpec, version: &str) -> Value {
    let mut paths = Map::new();
    for (path, item) in document["paths"].as_object().into_iter().flatten() {
        if matches!(
            below_resource(path, &replica.group, version, &replica.resource),
            Some("" | "/{name}" | "/{name}/status")
        ) {
            let reads =
                ["get", "parameters"].into_iter().filter_map(|key| Some((key, item.get(key)?.clone())));
            paths.insert(path.clone(), reads.collect());
        }
    }

    let mut components = json!({});
    for pointer in references(document, paths.values()) {
        if let Some((section, name)) =
            pointer.strip_prefix("/components/").and_then(|rest| rest.split_once('/'))
        {
            object_at(&mut components, section)
                .insert(name.to_owned(), document["components"][section][name].clone());
        }
    }
    json!({"openapi": document["openapi"], "info": document["info"], "paths": paths, "components": components})
}

/// A JSON pointer to each part of `document` that `roots` refer to, directly or not.
pub fn references<'a>(document: &'a Value, roots: impl Iterator<Item = &'a Value>) -> BTreeSet<String> {
    let (mut pending, mut found) = (Vec::from_iter(roots), BTreeSet::new());
    while let Some(value) = pending.pop() {
        pending.extend(value.as_array().into_iter().flatten());
        pending.extend(value.as_object().into_iter().flat_map(Map::values));
        if let Some(pointer) = value["$ref"].as_str().and_then(|target| target.strip_prefix('#'))
            && let Some(target) = document.pointer(pointer).filter(|target| !target.is_null())
            && found.insert(pointer.to_owned())
        {
            pending.push(target);
        }
    }
    found
}

pub fn merge(own: &mut Value, extract: &Value, added: &AddedType<'_>, version: &str) {
    if own.is_null() {
        *own = extract.clone();
        return;
    }
    if merge_paths(own, &extract["paths"], added, version) {
        object_at(own, "components");
        for (section, components) in extract["components"].as_object().into_iter().flatten() {
            merge_components(object_at(&mut own["components"], section), components, added);
        }
    }
}

/// Returns false if the document keeps a type of its own of that name.
pub(super) fn merge_paths(own: &mut Value, paths: &Value, added: &AddedType<'_>, version: &str) -> bool {
    let own = object_at(own, "paths");
    let is_same = |path: &String| below_resource(path, added.group, version, added.resource).is_some();
    if !added.replaces && own.keys().any(is_same) {
        return false;
    }
    own.retain(|path, _| !is_same(path));
    own.extend(paths.as_object().cloned().unwrap_or_default());
    true
}

pub(super) fn merge_components(own: &mut Map<String, Value>, components: &Value, added: &AddedType<'_>) {
    for (name, component) in components.as_object().into_iter().flatten() {
        // Keep the consumer's version of shared components, such as ObjectMeta.
        let is_resource = component["x-kubernetes-group-version-kind"][0]["group"] == added.group;
        if is_resource || !own.contains_key(name) {
            own.insert(name.clone(), component.clone());
        }
    }
}

/// Returns the part of `path` after the resource's name, or `None` if the path is for another resource.
fn below_resource<'a>(path: &'a str, group: &str, version: &str, resource: &str) -> Option<&'a str> {
    let mut rest = path.strip_prefix(&group_version_path(group, version))?;
    for optional in ["/watch/", "/namespaces/{namespace}/"] {
        if rest.starts_with(optional) {
            rest = &rest[optional.len() - 1..];
        }
    }
    let rest = rest.strip_prefix('/')?.strip_prefix(resource)?;
    (rest.is_empty() || rest.starts_with('/')).then_some(rest)
}
