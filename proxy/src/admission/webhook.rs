//! Admission for an API server that sends AdmissionReviews, and the configuration that makes it do so.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::StatusCode;
use serde_json::{Value, json};

use super::{Admission, Attempt};
use crate::{
    api::{CLUSTER_ANNOTATION, Status, names::is_workspace},
    catalog::{Catalog, Subject},
    config::{Config, Operation},
    expression::REQUEST_FIELDS,
    route::{self, Judges, Write},
};

const API_VERSION: &str = "admission.k8s.io/v1";

pub struct Hook<'a> {
    /// A plain cluster's path. Unset for kcp, which names the workspace on the object.
    cluster: Option<&'a str>,
    mutates: bool,
}

impl<'a> Hook<'a> {
    /// `/mutate` or `/validate`, after `/clusters/<path>` for a plain cluster.
    pub fn at(path: &'a str, config: &Config) -> Result<Self, Status> {
        let (cluster, last) = match path.strip_prefix("/clusters/").and_then(|rest| rest.split_once('/')) {
            Some((cluster, last)) => (Some(cluster), last),
            None => (None, path.trim_start_matches('/')),
        };
        let has_server = match cluster {
            Some(path) => config.clusters.iter().any(|cluster| cluster.path == path),
            None => config.upstream.is_some(),
        };
        if has_server && matches!(last, "mutate" | "validate") {
            return Ok(Self { cluster, mutates: last == "mutate" });
        }
        Err(Status::new(
            StatusCode::NOT_FOUND,
            "this port serves the URLs that `vwproxy webhook` prints, and no other",
        ))
    }

    /// The AdmissionReview that answers `review`.
    pub async fn answer(
        &self,
        admission: &Admission,
        catalog: &Catalog,
        config: &Config,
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
            self.decide(admission, catalog, config, review["request"].take(), &mut response).await
        {
            (response["allowed"], response["status"]) = (false.into(), refusal.to_value());
        }
        Ok(json!({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response}))
    }

    async fn decide(
        &self,
        admission: &Admission,
        catalog: &Catalog,
        config: &Config,
        mut asked: Value,
        response: &mut Value,
    ) -> Result<(), Status> {
        // CONNECT stores nothing.
        let Ok(operation) = serde_json::from_value::<Operation>(asked["operation"].clone()) else {
            return Ok(());
        };
        let (object, old) = (asked["object"].take(), asked["oldObject"].take());
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let on_object = [&old, &object]
            .into_iter()
            .find_map(|it| it["metadata"]["annotations"][CLUSTER_ANNOTATION].as_str());
        let Some(workspace) = self.cluster.or(on_object).filter(|name| is_workspace(name)).map(str::to_owned)
        else {
            let message = format!(
                "the object has no {CLUSTER_ANNOTATION}; for a plain cluster, run vwproxy webhook with --cluster"
            );
            return Err(Status::bad_request(message));
        };
        let [group, resource, subresource] =
            [&asked["resource"]["group"], &asked["resource"]["resource"], &asked["subResource"]].map(text);
        let write = Write {
            workspace: Some(&workspace),
            group: &group,
            resource: &resource,
            subresource: &subresource,
            operations: &[operation],
        };
        let judges = match (route::judges(config, &write), self.mutates) {
            (Judges { classes, .. }, true) => Judges { classes, ..Judges::default() },
            (all, false) => Judges { classes: Vec::new(), ..all },
        };
        let subject = Subject { catalog, config, workspace: &workspace, entry: None };
        let panel = admission.panel(&subject, &judges).await?;
        let request = REQUEST_FIELDS
            .into_iter()
            .map(|key| (key, asked.get(key).cloned().unwrap_or("".into())))
            .collect();
        let attempt = Attempt { operation, request, object, old };

        if let Some(choices) = &panel.choices
            && let Some(fill) = choices
                .decide(&attempt.object, &attempt.old, &Value::Null)
                .map_err(|cause| attempt.refusal(&[cause]))?
        {
            let mut filled = attempt.object.clone();
            choices.apply(fill, &mut filled);
            response["patchType"] = "JSONPatch".into();
            response["patch"] =
                STANDARD.encode(json!(json_patch::diff(&attempt.object, &filled)).to_string()).into();
        }
        if !panel.validates() {
            return Ok(());
        }
        let (verdict, warnings) = panel.validate(&subject, attempt).await?;
        response["warnings"] =
            warnings.iter().map(|warning| warning.replace(char::is_control, " ")).collect();
        verdict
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
