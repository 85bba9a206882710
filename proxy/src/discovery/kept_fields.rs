//! Removes from a replica's OpenAPI the fields that its `keep` leaves out. No I/O.

use serde_json::{Map, Value};

use super::{object_at, openapi::references};
use crate::{
    api::schema::{property, resolve},
    rewrite::Keep,
};

/// What a schema keeps if only some of its fields are kept. Its rules, defaults and examples could name the others.
const STRUCTURE: [&str; 3] = ["type", "description", "x-kubernetes-group-version-kind"];

/// `extract` is the part of a source's OpenAPI v3 that describes the type with this `kind`.
pub fn with_kept_fields(extract: &Value, kind: &str, keep: &Keep) -> Value {
    let mut document = extract.clone();
    let schemas = object_at(&mut document["components"], "schemas");
    for schema in schemas.values_mut().filter(|it| it["x-kubernetes-group-version-kind"][0]["kind"] == kind) {
        let metadata = schema["properties"].get("metadata").cloned();
        *schema = prune(extract, schema, keep);
        // Its schema is the same for all types, and clients know it by its reference.
        object_at(schema, "properties").extend(metadata.map(|it| ("metadata".into(), it)));
    }
    let used = references(&document, document["paths"].as_object().into_iter().flat_map(Map::values));
    let schemas = object_at(&mut document["components"], "schemas");
    schemas.retain(|name, _| used.contains(&format!("/components/schemas/{name}")));
    document
}

fn prune(document: &Value, schema: &Value, keep: &Keep) -> Value {
    if keep.is_whole {
        return schema.clone();
    }
    let schema = resolve(document, schema);
    let mut pruned: Value =
        STRUCTURE.into_iter().filter_map(|key| Some((key, schema.get(key)?.clone()))).collect();
    let (is_list, object) =
        schema.get("items").map_or((false, schema), |items| (true, resolve(document, items)));
    let mut properties = Map::new();
    for (key, keep) in &keep.members {
        properties.extend(property(object, key).map(|it| (key.clone(), prune(document, it, keep))));
    }
    let parent = if is_list { &mut pruned["items"] } else { &mut pruned };
    (parent["type"], parent["properties"]) = ("object".into(), properties.into());
    pruned
}
