//! Generates the OpenAPI v3 document of a type that is not bound yet. No I/O.

use serde_json::{Value, json};

use super::ExportedType;
use crate::api::group_version_path;

/// A document with what kubectl reads to explain, validate and patch a type.
pub fn describe(it: &ExportedType, version: &str) -> Option<Value> {
    let index = it.served.versions.iter().position(|served| served.name == version)?;
    let (kind, prefix) = (it.served.versions[index].kind(), group_version_path(&it.group, version));
    let identity = |kind: &str| json!({"group": it.group, "version": version, "kind": kind});
    let name = |kind: &str| it.group.rsplit('.').chain([version, kind]).collect::<Vec<_>>().join(".");
    let reference = |kind: &str| json!({"$ref": format!("#/components/schemas/{}", name(kind))});
    let typed = |schema: &Value, kind: &str| {
        let mut schema = Some(schema.clone()).filter(Value::is_object).unwrap_or(json!({"type": "object"}));
        let mut properties = json!({"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}});
        schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, own)| properties[key] = own.clone());
        (schema["properties"], schema["x-kubernetes-group-version-kind"]) =
            (properties, json!([identity(kind)]));
        schema
    };
    let list = json!({"type": "object", "required": ["items"], "properties": {"items": {"type": "array", "items": reference(kind)}}});

    let parameters = |names: &[&str], place: &str| -> Value {
        names.iter().map(|name| json!({"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}})).collect()
    };
    let operation = |action: &str, response: &str, takes: &[&str]| {
        let mut operation = json!({
            "responses": {"200": {"description": "OK", "content": {"application/json": {"schema": reference(response)}}}},
            "x-kubernetes-action": action,
            "x-kubernetes-group-version-kind": identity(kind),
        });
        if !takes.is_empty() {
            let content: Value = takes
                .iter()
                .map(|media| (format!("application/{media}"), json!({"schema": reference(kind)})))
                .collect();
            operation["requestBody"] = json!({"required": true, "content": content});
            operation["parameters"] = parameters(&["dryRun", "fieldManager", "fieldValidation"], "query");
        }
        operation
    };
    let (within, path_parameters) = match it.served.namespaced {
        true => ("/namespaces/{namespace}", &["name", "namespace"][..]),
        false => ("", &["name"][..]),
    };
    let (collection, mut paths) = (format!("{prefix}{within}/{}", it.resource), json!({}));
    paths[format!("{prefix}/{}", it.resource)] = json!({"get": operation("list", &it.list_kind, &[])});
    paths[format!("{collection}/{{name}}")] = json!({
        "parameters": parameters(path_parameters, "path"),
        "get": operation("get", kind, &[]),
        "put": operation("put", kind, &["json", "yaml"]),
        "patch": operation("patch", kind, &["apply-patch+yaml", "json-patch+json", "merge-patch+json"]),
        "delete": operation("delete", kind, &[]),
    });
    paths[collection] = json!({
        "parameters": parameters(&path_parameters[1..], "path"),
        "get": operation("list", &it.list_kind, &[]),
        "post": operation("post", kind, &["json", "yaml"]),
    });
    Some(json!({
        "openapi": "3.0.0",
        "info": {"title": "Kubernetes CRD Swagger", "version": "v0.1.0"},
        "paths": paths,
        "components": {"schemas": {name(kind): typed(&it.schemas[index], kind), name(&it.list_kind): typed(&list, &it.list_kind)}},
    }))
}
