//! Which types can be shared, and the replica that a Share stands for. No I/O.

use super::{
    GROUP,
    context::Settings,
    object::{MAX_SPEC_BYTES, ShareObject},
    spec::{Consumers, ShareSpec},
    status::Refusal,
};
use crate::{
    api::{
        names::is_built_in,
        request::{Document, RequestInfo, Target},
    },
    config::{BoundTo, Namespaced, ReplicaSpec, ShareId, SourceSpec, WorkspaceSelector},
    replica::Replica,
    workspace::Destination,
};

/// Whether a Share could change the response to this request.
pub fn may_apply(allows_secrets: bool, info: &RequestInfo, to: &Destination) -> bool {
    let is_shareable = match &info.target {
        Target::Resource(it) if is_merged(&it.group) => {
            it.resource == "configmaps" || allows_secrets && it.resource == "secrets"
        }
        Target::Resource(it) => is_custom(&it.group),
        Target::Discovery(Document::OpenApiGroup { .. }) | Target::Classes | Target::Other => false,
        Target::Discovery(document) => document.group().is_none_or(is_custom),
    };
    is_shareable && to.is_kcp && to.consumer().is_some()
}

/// Whether Shares of this group stand beside a consumer's own objects. Those are the Shares of ConfigMaps and Secrets.
pub fn is_merged(group: &str) -> bool {
    group.is_empty()
}

/// Workspaces bind kcp's own exports unasked, so such a binding is no consent.
pub fn is_kcps_own(export: &str) -> bool {
    export.ends_with(".kcp.io")
}

fn is_custom(group: &str) -> bool {
    !is_built_in(group) && !group.ends_with(".kcp.io") && group != GROUP
}

pub fn compile(id: &ShareId, object: &ShareObject, settings: &Settings) -> Result<Replica, Refusal> {
    let invalid = |message: String| Refusal::new("Invalid", message);
    let too_large = || {
        Refusal::new(
            "OverLimit",
            format!("its spec has more than {} KiB as JSON; shorten its lists", MAX_SPEC_BYTES >> 10),
        )
    };
    let json = object.spec.as_ref().ok_or_else(too_large)?;
    let spec: ShareSpec = serde_json::from_str(json).map_err(|error| invalid(format!("spec: {error}")))?;
    why_not_allowed(&spec, settings).map_or(Ok(()), |why| Err(Refusal::new("TypeNotAllowed", why)))?;
    if is_kcps_own(&spec.export) {
        return Err(invalid(
            "spec.export: workspaces bind kcp's own exports unasked; name an export of yours".into(),
        ));
    }
    let label_selector = match (spec.all, &spec.selector) {
        (Some(true), None) => None,
        (None, Some(selector)) => {
            Some(selector.to_text().map_err(|why| invalid(format!("spec.selector: {why}")))?)
        }
        _ => return Err(invalid("spec: set either all: true or selector".into())),
    };
    let Consumers { paths, types, except } = spec.consumers.unwrap_or_default();
    // The source and the export are named by the logical cluster, since a path can pass to another provider.
    let bound_to = BoundTo { workspace: id.cluster.clone(), export: spec.export };
    let replica = ReplicaSpec {
        name: id.to_string(),
        source: SourceSpec { workspace: Some(id.cluster.clone()), endpoint_slice: None },
        consumers: WorkspaceSelector::new(paths, types, except.unwrap_or_default(), bound_to),
        share: Some(id.clone()),
        merge: is_merged(&spec.group),
        group: spec.group,
        resource: spec.resource,
        label_selector,
        namespaces: spec.namespaces,
        from_namespace: spec.from_namespace,
        consumer_label: spec.consumer_label,
        keep: spec.keep.map(|paths| paths.into_iter().map(|path| path.0).collect()),
        cache: true,
        namespaced: Namespaced::Filter,
        shadow: false,
        keep_bookkeeping: false,
    };
    replica.first_error_as_share().map_or_else(|| Replica::alone(replica.clone()), Err).map_err(invalid)
}

fn why_not_allowed(spec: &ShareSpec, settings: &Settings) -> Option<&'static str> {
    match (&*spec.group, &*spec.resource) {
        ("", "configmaps") => None,
        ("", "secrets") if !settings.allows_secrets => {
            Some("Secrets cannot be shared here; ask vwproxy's operator to set shares.secrets: true")
        }
        ("", "secrets") => {
            spec.keep.is_none().then_some("a Share of secrets needs keep, such as [[type], [data, tls.crt]]")
        }
        (group, _) => (!is_custom(group))
            .then_some("of the types of kcp and of Kubernetes, only configmaps and secrets can be shared"),
    }
}
