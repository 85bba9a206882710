//! The built-in rules.

use std::collections::HashSet;

use serde_json::Value;

use super::request::{AdmissionRequest, RuleFailure};
use crate::{
    api::{Status, names::is_dns_subdomain, qualified_resource, status::Cause},
    config::{Operation, Preset, ValidationAction},
    workspace::{Destination, ResourceType, Workspaces, no_workspace},
};

const CLAIMABLE: [&str; 3] = ["configmaps", "secrets", "serviceaccounts"];

pub async fn evaluate(
    preset: Preset,
    request: &AdmissionRequest,
    to: &Destination,
    workspaces: &Workspaces,
) -> Result<Vec<RuleFailure>, Status> {
    if let Some(failures) = evaluate_offline(preset, request) {
        return Ok(failures);
    }
    // `cached-resources` is the one rule that looks beyond the request: at discovery, for the type's scope.
    let (group, resource) = group_resource(&request.object["spec"]);
    let workspace = workspaces.resolve(to.workspace().ok_or_else(no_workspace)?).await?;
    let found = match group.is_empty() || is_dns_subdomain(group) {
        true => ResourceType::discover_for_caller(&workspace, group, resource).await?,
        false => None,
    };
    let (action, why) = match found.map(|served| served.namespaced) {
        Some(false) => return Ok(Vec::new()),
        Some(true) => (ValidationAction::Deny, "is namespaced, and only cluster-scoped types can be cached"),
        None => (ValidationAction::Warn, "is not known in this workspace yet; it has to be cluster-scoped"),
    };
    let message = format!("{:.300} {why}", qualified_resource(group, resource));
    Ok(vec![failure(preset, action, Cause::invalid("spec.resource", message))])
}

/// `None` if the preset needs a server for this request.
pub fn evaluate_offline(preset: Preset, request: &AdmissionRequest) -> Option<Vec<RuleFailure>> {
    // An object that was stored before the preset was enabled must still be able to lose its finalizers.
    if request.operation == Operation::Update && request.object["metadata"]["deletionTimestamp"].is_string() {
        return Some(Vec::new());
    }
    match preset {
        Preset::KubeBind => Some(permission_claims(&request.object["spec"])),
        Preset::CachedResources => None,
    }
}

fn permission_claims(spec: &Value) -> Vec<RuleFailure> {
    let (claims, mut seen) = (spec["permissionClaims"].as_array().into_iter().flatten(), HashSet::new());
    let check = |(index, (group, resource)): (usize, (&str, &str))| {
        let (reason, why) = match group.is_empty() && CLAIMABLE.contains(&resource) {
            false => (
                "FieldValueNotSupported",
                "cannot be claimed: only core configmaps, secrets and serviceaccounts can",
            ),
            true if !seen.insert(resource.to_owned()) => ("FieldValueDuplicate", "is claimed twice"),
            true => return None,
        };
        let (field, name) = (format!("spec.permissionClaims[{index}]"), qualified_resource(group, resource));
        Some(failure(
            Preset::KubeBind,
            ValidationAction::Deny,
            Cause { reason, field, message: format!("{name:.300} {why}") },
        ))
    };
    claims.map(group_resource).enumerate().filter_map(check).collect()
}

fn group_resource(it: &Value) -> (&str, &str) {
    (it["group"].as_str().unwrap_or_default(), it["resource"].as_str().unwrap_or_default())
}

fn failure(preset: Preset, action: ValidationAction, mut cause: Cause) -> RuleFailure {
    cause.message += &format!(" (preset {})", preset.name());
    RuleFailure { rule: ("admission.presets", preset.name().into()), action, cause }
}
