//! The built-in rules.

use std::collections::HashSet;

use serde_json::Value;

use super::{Attempt, Findings};
use crate::{
    api::{Status, names::is_dns_subdomain, qualified_resource, status::Cause},
    catalog::{ResourceType, Subject},
    config::Preset,
};

const CLAIMABLE: [&str; 3] = ["configmaps", "secrets", "serviceaccounts"];

pub async fn judge(
    preset: Preset,
    subject: &Subject<'_>,
    attempt: &Attempt,
    findings: &mut Findings,
) -> Result<(), Status> {
    // One that was stored before the preset must still be able to lose its finalizers.
    if attempt.operation == crate::config::Operation::Update
        && attempt.object["metadata"]["deletionTimestamp"].is_string()
    {
        return Ok(());
    }
    match preset {
        Preset::KubeBind => findings.causes.extend(permission_claims(&attempt.object["spec"])),
        Preset::CachedResources => cached_resource(subject, &attempt.object["spec"], findings).await?,
    }
    Ok(())
}

fn group_resource(it: &Value) -> (&str, &str) {
    (it["group"].as_str().unwrap_or_default(), it["resource"].as_str().unwrap_or_default())
}

fn permission_claims(spec: &Value) -> Vec<Cause> {
    let (claims, mut seen) = (spec["permissionClaims"].as_array().into_iter().flatten(), HashSet::new());
    let judge = |(index, (group, resource)): (usize, _)| {
        let (field, name) = (format!("spec.permissionClaims[{index}]"), qualified_resource(group, resource));
        let (reason, why) = match group.is_empty() && CLAIMABLE.contains(&resource) {
            false => (
                "FieldValueNotSupported",
                "cannot be claimed: only core configmaps, secrets and serviceaccounts can",
            ),
            true if !seen.insert(resource) => ("FieldValueDuplicate", "is claimed twice"),
            true => return None,
        };
        Some(Cause { reason, field, message: format!("{name:.300} {why} (preset kube-bind)") })
    };
    claims.map(group_resource).enumerate().filter_map(judge).collect()
}

/// The one rule that looks beyond the request: at discovery, for the type's scope.
async fn cached_resource(subject: &Subject<'_>, spec: &Value, findings: &mut Findings) -> Result<(), Status> {
    let (group, resource) = group_resource(spec);
    let (workspace, name) =
        (subject.catalog.workspaces.resolve(subject.workspace).await?, qualified_resource(group, resource));
    let found = match group.is_empty() || is_dns_subdomain(group) {
        true => ResourceType::discover(&workspace, group, resource).await,
        false => Ok(None),
    };
    match found.map_err(|error| Status::unavailable(format!("vwproxy cannot read discovery in workspace {workspace}: {error}")))? {
        Some(served) if served.namespaced => {
            let message = format!("{name} is namespaced, and only cluster-scoped types can be cached (preset cached-resources)");
            findings.causes.push(Cause::invalid("spec.resource", message));
        }
        Some(_) => {}
        None => findings.warnings.push(format!(
            "spec.resource: {name:.300} is not known in this workspace yet; it has to be cluster-scoped (preset cached-resources)"
        )),
    }
    Ok(())
}
