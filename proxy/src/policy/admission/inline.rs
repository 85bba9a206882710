//! Admission of a write that passes through the proxy.
//!
//! A dry run with the caller's credentials gives the resulting object, whatever form the write has.
//! The real write then requires the resourceVersion that was checked. If that has changed, all is repeated.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::{Value, json};

use super::{chain::AdmissionChain, classes::Choices, duplicates, request::AdmissionRequest};
use crate::{
    api::{
        Response, Status, body,
        payload::{Payload, Precondition},
        query::escape,
        request::{Resource, Verb},
        warn,
    },
    auth::user_info,
    config::Operation,
    exchange::{Exchange, Next, Reply, Services, open},
    rewrite::Malformed,
    upstream::Error,
    workspace::Via,
};

const ATTEMPTS: u32 = 8;
/// The resourceVersion that a create requires. A server ignores it in a create, and no stored object has it.
const NO_VERSION: &str = "1";
/// The same for a virtual workspace, which forwards a create as a POST. A POST refuses any number, but ignores text.
const NO_VERSION_IN_SERVICE: &str = "vwproxy-create-only";

/// Why an attempt ended without the write being made.
enum WriteError {
    /// The server or a rule refused it, with this response.
    Refused(Box<Response>),
    Failed(Status),
    /// The object changed after it was checked.
    Changed,
}

struct InlineWrite<'a> {
    services: &'a Services,
    chain: &'a AdmissionChain<'a>,
    choices: Option<Choices>,
    exchange: &'a Exchange,
    resource: &'a Resource,
    next: &'a Next,
}

pub async fn admit(
    services: &Services,
    chain: &AdmissionChain<'_>,
    choices: Option<Choices>,
    mut exchange: Box<Exchange>,
    next: &Next,
) -> Result<Response, Status> {
    if chain.is_empty() && choices.is_none() {
        return next.run(exchange).await;
    }
    let resource = &exchange.resource()?.clone();
    if resource.ambiguous {
        return Err(Status::bad_request("the path has an empty, . or .. segment"));
    }
    if resource.verb == Verb::DeleteCollection {
        let message =
            "an admission rule checks each deletion of this type, so delete its objects one at a time";
        return Err(Status::new(StatusCode::METHOD_NOT_ALLOWED, message));
    }
    let body = exchange.buffer_body(services).await?;
    let mut warnings = Vec::new();
    // A server would ignore `?dryRun` beside DeleteOptions.
    if resource.verb != Verb::Delete {
        warnings = match duplicates::validate(&exchange, next).await? {
            Reply::Success(warnings) => warnings,
            Reply::Other(refusal) => return Ok(refusal),
        };
    }
    let write = InlineWrite { services, chain, choices, exchange: &exchange, resource, next };
    for attempt in 0..ATTEMPTS {
        let outcome = match resource.verb {
            Verb::Delete => write.delete(body.clone()).await,
            _ => write.store(body.clone()).await,
        };
        match outcome {
            Ok(response) => return Ok(duplicates::add_warnings(response, warnings)),
            Err(WriteError::Refused(response)) => return Ok(*response),
            Err(WriteError::Failed(status)) => return Err(status),
            Err(WriteError::Changed) => {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..10 << attempt))).await
            }
        }
    }
    Err(Status::new(
        StatusCode::CONFLICT,
        "the object kept changing while vwproxy's admission checked it; try again",
    ))
}

impl InlineWrite<'_> {
    async fn store(&self, body: Bytes) -> Result<Response, WriteError> {
        let is_post = self.resource.verb == Verb::Create;
        if is_post && self.choices.is_none() {
            let (_, object) = self.dry_run(self.exchange.with_body(body.clone())).await?;
            let warnings = self.evaluate(Operation::Create, object, Value::Null).await?;
            return self.send(self.exchange.with_body(body), &warnings).await;
        }
        let mut payload = Payload::read(&self.exchange.media_type(), body)?;
        let needs_old = !is_post && (self.choices.is_some() || self.chain.reads("oldObject", None));
        let old = if needs_old { self.old_object().await } else { Ok(Value::Null) };
        let (is_filled, old) = match old.and_then(|old| Ok((self.fill_class(&mut payload, &old)?, old))) {
            Ok(prepared) => prepared,
            // Only a caller who may make the write learns the reason.
            Err(refusal) => match self.dry_run(self.with_payload(&payload)).await {
                Err(WriteError::Refused(it)) if matches!(it.status().as_u16(), 400 | 422) => {
                    return Err(refusal.into());
                }
                outcome => return Err(outcome.err().unwrap_or(refusal.into())),
            },
        };
        if self.chain.is_empty() && (is_post || !is_filled) {
            return self.send(self.with_payload(&payload), &[]).await;
        }

        // A dry run keeps the stored resourceVersion. A virtual workspace sends 200 even for a
        // create, which then shows by having no resourceVersion.
        let (code, object) = self.dry_run(self.with_payload(&payload)).await?;
        let is_created = is_post || code == StatusCode::CREATED;
        let stored = |key: &str| object["metadata"][key].as_str().filter(|_| !is_created).map(str::to_owned);
        let (version, uid) = (stored("resourceVersion"), stored("resourceVersion").and(stored("uid")));
        if needs_old && old["metadata"]["resourceVersion"].as_str() != version.as_deref() {
            return Err(WriteError::Changed);
        }
        let changes_nothing = is_filled && object == old;
        let operation = if version.is_some() { Operation::Update } else { Operation::Create };
        let warnings = self.evaluate(operation, object, old).await?;
        // A real write would still get a new resourceVersion from kcp, the first time.
        if changes_nothing {
            return self.send(self.with_payload(&payload).with_parameter("dryRun", "All")?, &warnings).await;
        }
        if is_post || self.exchange.is_dry_run() {
            return self.send(self.with_payload(&payload), &warnings).await;
        }
        let absent = if is_created { NO_VERSION } else { NO_VERSION_IN_SERVICE };
        payload.require(&Precondition {
            resource_version: version.as_deref().unwrap_or(absent),
            uid: uid.as_deref(),
        })?;
        self.send_conditional(self.with_payload(&payload), &warnings).await
    }

    /// A delete has no dry run: it has no resulting object, and a server ignores `?dryRun` beside DeleteOptions.
    async fn delete(&self, body: Bytes) -> Result<Response, WriteError> {
        self.exchange.authorize(self.services, self.exchange.attributes()?).await?;
        let (old, Resource { group, resource, name, .. }) = (self.old_object().await?, self.resource);
        let Some(version) = old["metadata"]["resourceVersion"].as_str().map(str::to_owned) else {
            return Err(Status::object_not_found(group, resource, name.as_deref().unwrap_or_default()).into());
        };
        let (callers_version, conditional) = if body.is_empty() {
            let required = self.exchange.info.query.get("resourceVersion").map(str::to_owned);
            (required, self.exchange.without_body().with_parameter("resourceVersion", &version)?)
        } else {
            let mut options = Payload::read(&self.exchange.media_type(), body)?;
            (options.require_for_deletion(&version)?, self.with_payload(&options))
        };
        if callers_version.is_some_and(|required| required != version) {
            let message = "the resourceVersion in the precondition is not the object's; it has been modified";
            return Err(Status::new(StatusCode::CONFLICT, message).into());
        }
        let warnings = self.evaluate(Operation::Delete, Value::Null, old).await?;
        self.send_conditional(conditional, &warnings).await
    }

    /// Fills in a claim's class, and returns whether that has changed the payload.
    fn fill_class(&self, payload: &mut Payload, old: &Value) -> Result<bool, Status> {
        let Some(choices) = &self.choices else { return Ok(false) };
        let manager = self.exchange.info.query.get("fieldManager").unwrap_or_default();
        let (mut new, mut written) = (old.clone(), &Value::Null);
        match &*payload {
            Payload::Apply(applied) if choices.is_left_to_others(applied, old, manager) => return Ok(false),
            Payload::Object(object) | Payload::Apply(object) => (new, written) = (object.clone(), object),
            Payload::MergePatch(patch) if !old.is_null() => {
                json_patch::merge(&mut new, patch);
                written = patch;
            }
            Payload::JsonPatch(operations) if !old.is_null() => {
                let patch: json_patch::Patch = serde_json::from_value(json!(operations))
                    .map_err(|error| Status::bad_request(format!("{error:.300}")))?;
                json_patch::patch(&mut new, &patch).map_err(|error| {
                    Status::invalid(format!("the patch does not apply: {:.300}", error.to_string()))
                })?;
            }
            // The server refuses the rest: there is nothing to patch, or custom resources do not take that form.
            _ => return Ok(false),
        }
        let request =
            || AdmissionRequest::new(Operation::Update, self.resource, new.clone(), Value::Null, Value::Null);
        let fill = choices
            .decide(&new, old, written)
            .map_err(|cause| choices.deny(&request(), cause, self.chain.to))?;
        let Some(fill) = fill else { return Ok(false) };
        choices.apply(fill, &mut new);
        *payload = match payload {
            Payload::Object(_) => Payload::Object(new),
            Payload::Apply(_) => Payload::Apply(new),
            _ => Payload::JsonPatch(
                json_patch::diff(old, &new).0.iter().map(|operation| json!(operation)).collect(),
            ),
        };
        Ok(true)
    }

    /// The stored object, or null. A caller who may write it need not be allowed to get it, so an
    /// empty dry-run patch and the proxy's own identity are tried too.
    async fn old_object(&self) -> Result<Value, Status> {
        let path = self.exchange.head.uri.path();
        let get = self.exchange.without_body().at(Method::GET, path)?;
        let mut found = read_json(self.next.run(get.accepting_json()).await?).await;
        let is_forbidden =
            |found: &Result<Value, Error>| found.as_ref().is_err_and(|error| error.code() == Some(403));
        if is_forbidden(&found) && self.resource.verb == Verb::Patch {
            let mut patch = self.exchange.with_body("{}").at(Method::PATCH, &format!("{path}?dryRun=All"))?;
            patch
                .head
                .headers
                .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/merge-patch+json"));
            found = read_json(self.next.run(patch.accepting_json()).await?).await;
        }
        if is_forbidden(&found) && self.exchange.to.via != Via::Service {
            let (Resource { namespace, name, subresource, .. }, backend) =
                (self.resource, &self.exchange.backend);
            let below: String =
                name.iter().chain(subresource).map(|segment| format!("/{}", escape(segment))).collect();
            let url = backend
                .url(self.exchange.workspace()?, &(self.resource.collection(namespace.as_deref()) + &below));
            found = backend.own.get_json(&url).await;
        }
        match found {
            Err(error) if error.code() == Some(404) => Ok(Value::Null),
            found if is_forbidden(&found) => {
                let message = "vwproxy's admission needs the stored object: either you or vwproxy must be allowed to get it";
                Err(Status::new(StatusCode::FORBIDDEN, message))
            }
            found => Ok(found?),
        }
    }

    /// Returns the response's code, and the object that the write would store.
    async fn dry_run(&self, write: Box<Exchange>) -> Result<(StatusCode, Value), WriteError> {
        let response = self.next.run(write.with_parameter("dryRun", "All")?.accepting_json()).await?;
        match response.status() {
            code if code.is_success() => Ok((code, read_json(response).await.map_err(Status::from)?)),
            _ => Err(WriteError::Refused(Box::new(response))),
        }
    }

    /// Returns the warnings of a write that is admitted.
    async fn evaluate(
        &self,
        operation: Operation,
        object: Value,
        old: Value,
    ) -> Result<Vec<String>, WriteError> {
        let mut user = json!({});
        if self.chain.reads("request", Some("userInfo")) {
            let (backend, workspace) = self.exchange.callers_workspace(self.services)?;
            let unknown =
                |error| Status::unavailable(format!("vwproxy's admission cannot tell who you are: {error}"));
            user = json!(user_info(&self.exchange.identity, backend, workspace).await.map_err(unknown)?);
        }
        let decision =
            self.chain.evaluate(AdmissionRequest::new(operation, self.resource, object, old, user)).await?;
        match decision.denial {
            None => Ok(decision.warnings),
            Some(status) => {
                Err(WriteError::Refused(Box::new(with_warnings(status.into_response(), &decision.warnings))))
            }
        }
    }

    fn with_payload(&self, payload: &Payload) -> Box<Exchange> {
        let (media_type, body) = payload.write();
        let mut write = self.exchange.with_body(body);
        write.head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        write
    }

    async fn send(&self, write: Box<Exchange>, warnings: &[String]) -> Result<Response, WriteError> {
        Ok(with_warnings(self.next.run(write).await?, warnings))
    }

    /// Sends a write with the proxy's precondition. If a conflict is the caller's own, the next dry run shows it.
    async fn send_conditional(
        &self,
        write: Box<Exchange>,
        warnings: &[String],
    ) -> Result<Response, WriteError> {
        let response = self.send(write, warnings).await?;
        match response.status().as_u16() {
            409 => Err(WriteError::Changed),
            // An update fails on `NO_VERSION_IN_SERVICE` because it is not a number.
            400 | 422 | 500 => {
                let (head, chunks) = open(response);
                let text = chunks.collect().await.map_err(Status::from)?;
                match memchr::memmem::find(&text, NO_VERSION_IN_SERVICE.as_bytes()) {
                    Some(_) => Err(WriteError::Changed),
                    None => Ok(Response::from_parts(head, body::full(text))),
                }
            }
            _ => Ok(response),
        }
    }
}

async fn read_json(response: Response) -> Result<Value, Error> {
    let (head, chunks) = open(response);
    let text = chunks.collect().await?;
    match head.status.is_success() {
        true => Ok(serde_json::from_slice(&text).map_err(Malformed::from)?),
        false => Err(Error::refusal(head.status, &text)),
    }
}

fn with_warnings(mut response: Response, warnings: &[String]) -> Response {
    warnings.iter().for_each(|warning| warn(response.headers_mut(), warning));
    response
}

impl From<Status> for WriteError {
    fn from(status: Status) -> Self {
        Self::Failed(status)
    }
}
