//! Looks for the APIs and fields that policies name, since a misspelt one turns its policy off.

use serde_json::Value;

use super::Check;
use crate::{
    api::{group_version_path, qualified_resource, query::escape},
    catalog::ResourceType,
    config::{ClassesSpec, Config},
    system_bindings::ExportedType,
    workspace::Workspace,
};

/// Where a policy's types may come from.
pub struct Places<'a> {
    pub config: &'a Config,
    pub paths: &'a [String],
    /// Of all system bindings.
    pub exported: &'a [std::sync::Arc<ExportedType>],
}

impl Check<'_> {
    /// Warns unless some place has the resource, or with `*` anything in the group.
    pub(super) async fn api(&mut self, places: &Places<'_>, key: &str, group: &str, resource: &str) {
        let is_it = |own_group: &str, own: &str| own_group == group && (resource == "*" || own == resource);
        let is_offered = places.config.replicas.iter().any(|it| is_it(&it.group, &it.resource))
            || places.exported.iter().any(|it| is_it(&it.group, &it.resource));
        if is_offered || places.paths.is_empty() || group == "*" || group.is_empty() && resource == "*" {
            return;
        }
        for path in places.paths {
            let Ok(workspace) = self.catalog.workspaces.resolve(path).await else { continue };
            let is_served = match resource {
                "*" => get(&workspace, &format!("/apis/{}", escape(group))).await.is_some(),
                _ => matches!(ResourceType::discover(&workspace, group, resource).await, Ok(Some(_))),
            };
            if is_served {
                return;
            }
        }
        let name =
            if resource == "*" { format!("the group {group}") } else { qualified_resource(group, resource) };
        self.warn(
            key,
            format!("no workspace that it applies to serves {name} now; check the spelling, and the plural"),
        );
    }

    /// Warns if the claim's schema, where one can be found, lacks the field that is filled in.
    pub(super) async fn class_field(&mut self, places: &Places<'_>, key: &str, entry: &ClassesSpec) {
        let (group, resource) = (&entry.claim.group, &entry.claim.resource);
        let exported = places.exported.iter().find(|it| it.group == *group && it.resource == *resource);
        let mut schema = exported.and_then(|it| it.schemas.first().cloned());
        for path in places.paths {
            if schema.is_none()
                && let Ok(workspace) = self.catalog.workspaces.resolve(path).await
            {
                schema = schema_in(&workspace, group, resource).await;
            }
        }
        let field = &entry.fields.class_ref;
        if schema.is_some_and(|schema| !has_field(&schema, field)) {
            let message = format!("the schema of {} has no {field}", qualified_resource(group, resource));
            self.warn(&format!("{key}.fields.classRef"), message);
        }
    }
}

async fn get(workspace: &Workspace, path: &str) -> Option<Value> {
    workspace.backend.own.get_json(&workspace.url(path)).await.ok()
}

async fn schema_in(workspace: &Workspace, group: &str, resource: &str) -> Option<Value> {
    let served = ResourceType::discover(workspace, group, resource).await.ok()??;
    let version = &served.versions[0];
    let document =
        get(workspace, &format!("/openapi/v3{}", group_version_path(group, &version.name))).await?;
    let is_it = |kind: &Value| kind["group"] == group && kind["kind"] == version.kind();
    let mut schemas = document["components"]["schemas"].as_object()?.values();
    schemas.find(|schema| is_it(&schema["x-kubernetes-group-version-kind"][0])).cloned()
}

fn has_field(mut schema: &Value, field: &str) -> bool {
    for key in field.split('.') {
        match schema["properties"].get(key) {
            Some(below) => schema = below,
            None => {
                return schema["x-kubernetes-preserve-unknown-fields"] == true
                    || schema.get("additionalProperties").is_some();
            }
        }
    }
    true
}
