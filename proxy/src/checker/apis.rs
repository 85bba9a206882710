//! Looks for the APIs and fields that a policy names, since a misspelt one silently turns the policy off.

use serde_json::Value;

use super::Checker;
use crate::{
    api::{group_version_path, qualified_resource, query::escape},
    workspace::{ResourceType, Workspace},
};

impl Checker {
    /// Warns unless one of these workspaces has the resource. `*` stands for any resource of the group.
    pub async fn expect_api(&mut self, paths: &[String], key: &str, group: &str, resource: &str) {
        let is_added = self
            .added_types
            .iter()
            .any(|it| it.group == group && (resource == "*" || it.resource == resource));
        if is_added || paths.is_empty() || group == "*" || group.is_empty() && resource == "*" {
            return;
        }
        for path in paths {
            let Ok(workspace) = self.workspaces.resolve(path).await else { continue };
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

    /// Warns if a schema of the resource can be found, and lacks `field`.
    pub async fn expect_field(
        &mut self,
        paths: &[String],
        key: &str,
        group: &str,
        resource: &str,
        field: &str,
    ) {
        let added = self.added_types.iter().filter(|it| it.group == group && it.resource == resource);
        let mut schema = added.filter_map(|it| it.schema.clone()).next();
        for path in paths {
            if schema.is_none()
                && let Ok(workspace) = self.workspaces.resolve(path).await
            {
                schema = schema_in(&workspace, group, resource).await;
            }
        }
        if schema.is_some_and(|schema| !has_field(&schema, field)) {
            self.warn(key, format!("the schema of {} has no {field}", qualified_resource(group, resource)));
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
