//! Moves one resource from a source's OpenAPI v3 document into a consumer's. No I/O.

use serde_json::{Map, Value, json};

use super::object_at;
use crate::{api::group_version_path, config::Replica};

/// The resource's read operations and the components that they use. The source's other
/// types are none of the consumer's business.
pub fn extract(document: &Value, replica: &Replica, version: &str) -> Value {
    let mut paths = Map::new();
    for (path, item) in document["paths"].as_object().into_iter().flatten() {
        if matches!(below_resource(path, replica, version), Some("" | "/{name}" | "/{name}/status")) {
            let reads =
                ["get", "parameters"].into_iter().filter_map(|key| Some((key, item.get(key)?.clone())));
            paths.insert(path.clone(), reads.collect());
        }
    }

    let mut components = json!({});
    let mut pending: Vec<&Value> = paths.values().collect();
    while let Some(value) = pending.pop() {
        pending.extend(value.as_array().into_iter().flatten());
        pending.extend(value.as_object().into_iter().flat_map(Map::values));
        let reference =
            value["$ref"].as_str().and_then(|target| target.strip_prefix("#/components/")?.split_once('/'));
        if let Some((section, name)) = reference
            && components[section][name].is_null()
            && let Some(component) =
                document["components"][section].get(name).filter(|component| !component.is_null())
        {
            object_at(&mut components, section).insert(name.to_owned(), component.clone());
            pending.push(component);
        }
    }
    json!({"openapi": document["openapi"], "info": document["info"], "paths": paths, "components": components})
}

pub fn merge(own: &mut Value, extract: &Value, replica: &Replica, version: &str) {
    if own.is_null() {
        *own = extract.clone();
        return;
    }
    let paths = object_at(own, "paths");
    let is_same = |path: &String| below_resource(path, replica, version).is_some();
    if !replica.replaces() && paths.keys().any(is_same) {
        return;
    }
    paths.retain(|path, _| !is_same(path));
    paths.extend(extract["paths"].as_object().cloned().unwrap_or_default());

    object_at(own, "components");
    for (section, components) in extract["components"].as_object().into_iter().flatten() {
        let own = object_at(&mut own["components"], section);
        for (name, component) in components.as_object().into_iter().flatten() {
            // Shared components, such as ObjectMeta, stay the consumer's.
            let is_resource = component["x-kubernetes-group-version-kind"][0]["group"] == replica.group;
            if is_resource || !own.contains_key(name) {
                own.insert(name.clone(), component.clone());
            }
        }
    }
}

/// What follows the resource in one of its paths.
fn below_resource<'a>(path: &'a str, replica: &Replica, version: &str) -> Option<&'a str> {
    let mut rest = path.strip_prefix(&group_version_path(&replica.group, version))?;
    for optional in ["/watch/", "/namespaces/{namespace}/"] {
        if rest.starts_with(optional) {
            rest = &rest[optional.len() - 1..];
        }
    }
    let rest = rest.strip_prefix('/')?.strip_prefix(&replica.resource)?;
    (rest.is_empty() || rest.starts_with('/')).then_some(rest)
}
