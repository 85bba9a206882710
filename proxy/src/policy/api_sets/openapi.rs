//! Removes hidden APIs from an OpenAPI document, v2 or v3. No I/O.

use http::Method;
use serde_json::Value;

use super::ApiSet;
use crate::{
    api::{
        protobuf,
        request::{RequestInfo, Target},
    },
    discovery::references,
};

/// Removes the paths of hidden APIs, and the schemas that only those APIs use.
pub(super) fn prune(document: &mut Value, set: &ApiSet<'_>) {
    let is_hidden = |path: &str| {
        let info = path.parse().ok().and_then(|uri| RequestInfo::parse(&Method::GET, &uri).ok());
        match info.map(|info| info.target) {
            Some(Target::Resource(resource)) => set.hides(&resource.group, &resource.resource),
            Some(Target::Discovery(document)) => {
                document.group().is_some_and(|group| set.hides_all_of(group))
            }
            _ => false,
        }
    };
    let Some(paths) = document.get_mut("paths").and_then(Value::as_object_mut) else { return };
    let (hidden, shown): (Vec<_>, Vec<_>) =
        std::mem::take(paths).into_iter().partition(|(path, _)| is_hidden(path));
    paths.extend(shown);

    let section = if document.get("definitions").is_some() { "/definitions" } else { "/components/schemas" };
    let schemas = || document.pointer(section).and_then(Value::as_object).into_iter().flatten();
    let is_of_hidden_group =
        |schema: &Value| match schema["x-kubernetes-group-version-kind"].as_array().map(Vec::as_slice) {
            Some([kind]) => set.hides_all_of(kind["group"].as_str().unwrap_or_default()),
            _ => false,
        };
    let mut removable = references(document, hidden.iter().map(|(_, item)| item));
    removable.extend(
        schemas()
            .filter(|(_, schema)| is_of_hidden_group(schema))
            .map(|(name, _)| format!("{section}/{name}")),
    );
    let others = schemas()
        .filter(|(name, _)| !removable.contains(&format!("{section}/{name}")))
        .map(|(_, schema)| schema);
    let used = references(document, others.chain([&document["paths"]]));
    if let Some(schemas) = document.pointer_mut(section).and_then(Value::as_object_mut) {
        schemas.retain(|name, _| {
            let pointer = format!("{section}/{name}");
            !removable.contains(&pointer) || used.contains(&pointer)
        });
    }
}

/// Filters a protobuf v2 document to the paths and definitions in the JSON `pruned`. `None` if it is malformed.
pub fn prune_protobuf(document: &[u8], pruned: &Value) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    for field in protobuf::fields(document)? {
        // Field numbers in gnostic's Document: `paths` is 8 with entries in 2, `definitions` is 9 with entries in 1.
        let (kept, entries) = match field.number {
            8 => (&pruned["paths"], 2),
            9 => (&pruned["definitions"], 1),
            _ => {
                out.extend_from_slice(field.raw);
                continue;
            }
        };
        let mut content = Vec::new();
        for entry in protobuf::fields(field.content)? {
            if entry.number != entries
                || kept.get(str::from_utf8(protobuf::all(entry.content, 1)?.last()?).ok()?).is_some()
            {
                content.extend_from_slice(entry.raw);
            }
        }
        out.extend(protobuf::field(field.number, &content));
    }
    Some(out)
}
