//! Adds a resource to an OpenAPI v2 document. It is converted from v3, since kcp's v2 has no custom resources. No I/O.

use serde_json::{Map, Value, json};

use crate::discovery::{
    AddedType, object_at,
    openapi::{merge_components, merge_paths},
};

const PRESERVES_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";
const KINDS: &str = "x-kubernetes-group-version-kind";

/// `extract` is the resource's part of an OpenAPI v3 document.
pub fn merge(own: &mut Value, extract: &Value, added: &AddedType<'_>, version: &str) {
    if merge_paths(own, &map_values(&extract["paths"], path_item), added, version) {
        let definitions = map_values(&extract["components"]["schemas"], definition);
        merge_components(object_at(own, "definitions"), &definitions, added);
    }
}

fn path_item(v3: &Value) -> Value {
    let mut item = v3.clone();
    item.get_mut("get").into_iter().for_each(convert_operation);
    convert_parameters(&mut item);
    item
}

fn convert_operation(operation: &mut Value) {
    let Some(responses) = operation.get_mut("responses").and_then(Value::as_object_mut) else { return };
    let mut produces = Vec::new();
    for response in responses.values_mut().filter_map(Value::as_object_mut) {
        if let Some(Value::Object(content)) = response.shift_remove("content") {
            produces = content.keys().cloned().collect();
            response.extend(content.values().next().map(|it| ("schema".into(), schema(&it["schema"]))));
        }
    }
    (operation["produces"], operation["schemes"]) = (produces.into(), json!(["https"]));
    convert_parameters(operation);
}

/// In v2, a parameter has the members of its schema.
fn convert_parameters(parent: &mut Value) {
    let parameters = parent.get_mut("parameters").and_then(Value::as_array_mut).into_iter().flatten();
    for parameter in parameters.filter_map(Value::as_object_mut) {
        if let Some(Value::Object(schema)) = parameter.shift_remove("schema") {
            parameter.extend(schema);
        }
    }
}

fn definition(v3: &Value) -> Value {
    // With any property listed, kubectl would refuse all others.
    if v3[PRESERVES_UNKNOWN] == true && v3[KINDS].is_array() {
        return json!({"type": "object", KINDS: v3[KINDS]});
    }
    schema(v3)
}

/// Leaves out what v2 cannot express, and what would then make kubectl refuse a valid object, as a server does for a CRD.
fn schema(v3: &Value) -> Value {
    let Some(members) = v3.as_object() else { return v3.clone() };
    let (is_nullable, preserves_unknown) = (v3["nullable"] == true, v3[PRESERVES_UNKNOWN] == true);
    let is_open = is_nullable || preserves_unknown;
    let mut v2 = Map::new();
    for (key, value) in members {
        let converted = match key.as_str() {
            "allOf" | "anyOf" | "oneOf" | "not" | "nullable" | "default" => continue,
            "items" | "properties" if is_open => continue,
            "type" if is_nullable || preserves_unknown && (value == "object" || value == "array") => continue,
            "$ref" => reference(value),
            "items" | "additionalProperties" => schema(value),
            "properties" => map_values(value, schema),
            "required" => {
                let is_kept = |name: &&Value| {
                    v3["properties"][name.as_str().unwrap_or_default()]["nullable"] != true
                        && v3["additionalProperties"]["nullable"] != true
                };
                let kept: Vec<Value> =
                    value.as_array().into_iter().flatten().filter(is_kept).cloned().collect();
                if kept.is_empty() {
                    continue;
                }
                kept.into()
            }
            _ => value.clone(),
        };
        v2.insert(key.clone(), converted);
    }
    // v3 wraps a reference that has a description beside it.
    v2.extend(v3["allOf"][0].get("$ref").map(|target| ("$ref".into(), reference(target))));
    v2.into()
}

fn reference(v3: &Value) -> Value {
    v3.as_str().unwrap_or_default().replace("#/components/schemas/", "#/definitions/").into()
}

fn map_values(object: &Value, convert: fn(&Value) -> Value) -> Value {
    object.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), convert(value))).collect()
}
