//! A write as rules see it, and the ways in which it can fail them.

use serde_json::{Map, Value, json};

use crate::{
    api::{Status, request::Resource, status::Cause},
    config::{Operation, ValidationAction},
    exchange::Refusal,
    metrics::METRICS,
    workspace::Destination,
};

/// The field of a cause that concerns no field in particular.
pub const WHOLE_OBJECT: &str = "object";
/// The most causes, and the most warnings, in one response.
const MAX_REPORTED: usize = 50;

pub struct AdmissionRequest {
    pub operation: Operation,
    /// CEL's `request`: the AdmissionRequest without its objects.
    pub request: Value,
    /// Null in a delete.
    pub object: Value,
    /// Null in a create, and if no rule reads it.
    pub old: Value,
}

/// One validation that is false or could not be evaluated.
pub struct RuleFailure {
    /// The key in the config, and the rule's name.
    pub rule: (&'static str, String),
    pub action: ValidationAction,
    pub cause: Cause,
}

pub struct Decision {
    pub denial: Option<Status>,
    pub warnings: Vec<String>,
}

impl AdmissionRequest {
    /// Builds `request` as the API server does, which leaves out the fields that are empty.
    pub fn new(operation: Operation, resource: &Resource, object: Value, old: Value, user: Value) -> Self {
        let Resource { group, version, resource, subresource, namespace, name, .. } = resource;
        let subject = if object.is_null() { &old } else { &object };
        let api_version = subject["apiVersion"].as_str().unwrap_or_default();
        let (kind_group, kind_version) = api_version.split_once('/').unwrap_or(("", api_version));
        let name = name.as_deref().or(subject["metadata"]["name"].as_str());
        let namespace =
            if group.is_empty() && resource == "namespaces" { name } else { namespace.as_deref() };
        let fields = [
            ("operation", json!(operation)),
            ("kind", json!({"group": kind_group, "version": kind_version, "kind": subject["kind"]})),
            ("resource", json!({"group": group, "version": version, "resource": resource})),
            ("subResource", json!(subresource)),
            ("name", json!(name)),
            ("namespace", json!(namespace)),
            ("userInfo", user),
        ];
        let present = fields.into_iter().filter(|(_, value)| !value.is_null());
        let request: Map<_, _> = present.map(|(key, value)| (key.to_owned(), value)).collect();
        Self { operation, request: request.into(), object, old }
    }

    /// Counts and logs the failures, each rule once, and turns them into what the caller gets.
    pub fn decide(&self, failures: &[RuleFailure], to: &Destination) -> Decision {
        let text = |pointer| self.request.pointer(pointer).and_then(Value::as_str);
        for RuleFailure { rule: (policy, rule), action, .. } in
            failures.chunk_by(|a, b| a.rule == b.rule).map(|it| &it[0])
        {
            let (resource, namespace, name) = (text("/resource/resource"), text("/namespace"), text("/name"));
            Refusal {
                policy,
                rule,
                action: *action,
                to,
                resource: resource.unwrap_or_default(),
                namespace,
                name,
            }
            .record();
        }
        let with = |action| failures.iter().filter(move |it| it.action == action).take(MAX_REPORTED);
        let causes: Vec<Cause> = with(ValidationAction::Deny).map(|failure| failure.cause.clone()).collect();
        let warnings: Vec<String> = with(ValidationAction::Warn).map(RuleFailure::to_string).collect();
        let [group, kind, name] =
            ["/kind/group", "/kind/kind", "/name"].map(|it| text(it).unwrap_or_default());
        let denial = (!causes.is_empty()).then(|| Status::invalid_object(group, kind, name, &causes));
        let outcome = match (&denial, warnings.is_empty()) {
            (Some(_), _) => "denied",
            (None, false) => "warned",
            (None, true) => "allowed",
        };
        METRICS.admissions.of(outcome).inc();
        Decision { denial, warnings }
    }
}

impl std::fmt::Display for RuleFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.cause.field == WHOLE_OBJECT { f.write_str(&self.cause.message) } else { self.cause.fmt(f) }
    }
}
