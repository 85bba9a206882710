//! Admission for an API server that sends AdmissionReviews, and the configuration that makes it do so.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::StatusCode;
use serde_json::{Value, json};

use super::{Admission, Write, request::AdmissionRequest};
use crate::{
    api::{CLUSTER_ANNOTATION, Status, names::is_workspace},
    config::{Config, Operation},
    expression::REQUEST_FIELDS,
    workspace::{Destination, Workspaces},
};

const API_VERSION: &str = "admission.k8s.io/v1";

/// One URL of the webhook.
pub struct Hook<'a> {
    config: &'a Config,
    /// A plain cluster's path. `None` for kcp, which names the workspace on the object.
    cluster: Option<&'a str>,
    mutates: bool,
}

impl<'a> Hook<'a> {
    /// `/mutate` or `/validate`, after `/clusters/<path>` for a plain cluster.
    pub fn at(path: &'a str, config: &'a Config) -> Result<Self, Status> {
        let (cluster, last) = match path.strip_prefix("/clusters/").and_then(|rest| rest.split_once('/')) {
            Some((cluster, last)) => (Some(cluster), last),
            None => (None, path.trim_start_matches('/')),
        };
        let has_server = match cluster {
            Some(path) => config.clusters.iter().any(|cluster| cluster.path == path),
            None => config.upstream.is_some(),
        };
        if has_server && matches!(last, "mutate" | "validate") {
            return Ok(Self { config, cluster, mutates: last == "mutate" });
        }
        Err(Status::new(
            StatusCode::NOT_FOUND,
            "this port serves the URLs that `vwproxy webhook` prints, and no other",
        ))
    }

    /// Returns the AdmissionReview with the response to `review`.
    pub async fn respond(
        &self,
        admission: &Admission,
        workspaces: &Workspaces,
        review: &[u8],
    ) -> Result<Value, Status> {
        let mut review: Value = serde_json::from_slice(review)
            .map_err(|error| Status::bad_request(format!("the body is not JSON: {error}")))?;
        if review["apiVersion"] != API_VERSION || !review["request"]["uid"].is_string() {
            return Err(Status::bad_request(format!(
                "the body is not an AdmissionReview of {API_VERSION} with a request"
            )));
        }
        let mut response = json!({"uid": review["request"]["uid"], "allowed": true});
        if let Err(refusal) =
            self.decide(admission, workspaces, review["request"].take(), &mut response).await
        {
            (response["allowed"], response["status"]) = (false.into(), refusal.to_value());
        }
        Ok(json!({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response}))
    }

    async fn decide(
        &self,
        admission: &Admission,
        workspaces: &Workspaces,
        mut asked: Value,
        response: &mut Value,
    ) -> Result<(), Status> {
        // CONNECT stores nothing.
        let Ok(operation) = serde_json::from_value::<Operation>(asked["operation"].clone()) else {
            return Ok(());
        };
        let (object, old) = (asked["object"].take(), asked["oldObject"].take());
        let [group, resource, subresource] =
            [&asked["resource"]["group"], &asked["resource"]["resource"], &asked["subResource"]]
                .map(|value| value.as_str().unwrap_or_default());
        let to =
            &self.destination(if operation == Operation::Create { &object } else { &old }, subresource)?;
        let write = Write { to, group, resource, subresource, operations: &[operation] };
        let fields = REQUEST_FIELDS.into_iter().filter_map(|key| Some((key, asked.get(key)?.clone())));
        let request = AdmissionRequest { operation, request: fields.collect(), object, old };

        if self.mutates {
            let Some(choices) = admission.choices(workspaces, &write).await? else { return Ok(()) };
            let fill = choices.decide(&request.object, &request.old, &Value::Null);
            if let Some(fill) = fill.map_err(|cause| choices.deny(&request, cause, to))? {
                let mut filled = request.object.clone();
                choices.apply(fill, &mut filled);
                response["patchType"] = "JSONPatch".into();
                response["patch"] =
                    STANDARD.encode(json!(json_patch::diff(&request.object, &filled)).to_string()).into();
            }
            return Ok(());
        }
        let chain = admission.chain(workspaces, &write).await?;
        if chain.is_empty() {
            return Ok(());
        }
        let decision = chain.evaluate(request).await?;
        response["warnings"] =
            decision.warnings.iter().map(|warning| warning.replace(char::is_control, " ")).collect();
        decision.denial.map_or(Ok(()), Err)
    }

    /// `trusted` is the object whose annotation kcp has set: the stored one, or the new one in a create.
    /// A Scale has no annotations, so its workspace stays unknown, and every rule for it applies.
    fn destination(&self, trusted: &Value, subresource: &str) -> Result<Destination, Status> {
        let workspace = self.cluster.or(trusted["metadata"]["annotations"][CLUSTER_ANNOTATION].as_str());
        if !workspace.map_or(subresource == "scale", is_workspace) {
            let message = format!(
                "the object has no {CLUSTER_ANNOTATION}; for a plain cluster, run vwproxy webhook with --cluster"
            );
            return Err(Status::bad_request(message));
        }
        Ok(Destination::named(self.config, workspace))
    }
}

/// A MutatingWebhookConfiguration if there are classes, and a validating one if there are rules or presets.
pub fn configurations(config: &Config, url: &str, ca: &str) -> Vec<Value> {
    let rule = |group: &str, resources: Value, operations: &[Operation]| json!({"apiGroups": [group], "apiVersions": ["*"], "resources": resources, "operations": operations});
    let writes = [Operation::Create, Operation::Update];
    let claims =
        config.classes.iter().map(|entry| rule(&entry.claim.group, json!([entry.claim.resource]), &writes));
    // A server refuses * beside a name in one list.
    let rules = config
        .admission
        .rules
        .iter()
        .map(|it| &it.matches)
        .flat_map(|it| it.resources.iter().map(|name| rule(&it.group, json!([name]), &it.operations)));
    let presets = config
        .admission
        .presets
        .iter()
        .map(|preset| preset.resources())
        .map(|(group, resources)| rule(group, json!(resources), &writes));
    let hooks: [(_, _, Vec<Value>); 2] = [
        ("Mutating", "mutate", claims.collect()),
        ("Validating", "validate", rules.chain(presets).collect()),
    ];
    let configuration = |(kind, path, all): (&str, &str, Vec<Value>)| {
        let rules: Vec<&Value> = all
            .iter()
            .enumerate()
            .filter(|(index, rule)| !all[..*index].contains(rule))
            .map(|(_, rule)| rule)
            .collect();
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": format!("{kind}WebhookConfiguration"),
            "metadata": {"name": "vwproxy"},
            "webhooks": [{
                "name": format!("{path}.admission.vwproxy"),
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "failurePolicy": "Fail",
                "timeoutSeconds": 15,
                "clientConfig": {"url": format!("{url}/{path}"), "caBundle": STANDARD.encode(ca)},
                "rules": rules,
            }],
        })
    };
    hooks.into_iter().filter(|(.., rules)| !rules.is_empty()).map(configuration).collect()
}
