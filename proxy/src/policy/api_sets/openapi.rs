//! Removes hidden APIs from an OpenAPI document, v2 or v3. No I/O.

use http::Method;
use serde_json::Value;

use super::ApiSet;
use crate::{
    api::request::{RequestInfo, Target},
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
