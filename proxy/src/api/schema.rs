//! Looks fields up in an OpenAPI v3 schema.

use std::sync::LazyLock;

use serde_json::{Value, json};

/// The schema of an object's member, if the object may have it.
pub fn property<'a>(object: &'a Value, key: &str) -> Option<&'a Value> {
    static ANYTHING: LazyLock<Value> =
        LazyLock::new(|| json!({"x-kubernetes-preserve-unknown-fields": true}));
    let is_open =
        object["x-kubernetes-preserve-unknown-fields"] == true || object["additionalProperties"] == true;
    let of_map = object.get("additionalProperties").filter(|it| it.is_object());
    object["properties"].get(key).or(of_map).or(is_open.then(|| &*ANYTHING))
}

/// Follows a reference, which Kubernetes also writes as the only item of `allOf`.
pub fn resolve<'a>(document: &'a Value, schema: &'a Value) -> &'a Value {
    let reference = schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str());
    reference.and_then(|it| document.pointer(it.strip_prefix('#')?)).unwrap_or(schema)
}

/// Whether an object of this schema may have a field at `path`. A path that leads into a list goes on in its items.
pub fn has_field(document: &Value, schema: &Value, path: &[&str]) -> bool {
    let below = |schema, key: &&str| {
        let schema = resolve(document, schema);
        property(schema.get("items").map_or(schema, |items| resolve(document, items)), key)
    };
    path.iter().try_fold(schema, below).is_some()
}
