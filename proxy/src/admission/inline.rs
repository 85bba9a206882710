//! Admission of a write on its way through the proxy.
//!
//! A dry run with the caller's credentials gives the resulting object, whatever the write's form.
//! The real write then requires the version that was checked, and all starts over if that has moved.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use serde_json::{Value, json};

use super::{Attempt, Panel};
use crate::{
    api::{
        Body, Response, Status, body,
        payload::{Payload, Precondition},
        query::escape,
        request::{Resource, Verb},
        status::Cause,
        warn,
    },
    auth::{Attributes, Caller, user_info},
    call::{Head, Next, read_body},
    catalog::Subject,
    config::Operation,
    rewrite::Malformed,
    upstream::{Chunks, Error},
};

const ATTEMPTS: u32 = 8;
/// Required of an object that is not to exist. A server ignores it in a create, and no object has it.
const NO_VERSION: &str = "1";

/// What ends a write before it is made.
enum Halt {
    /// The server's own answer, or the refusal.
    Answer(Box<Response>),
    Failure(Status),
    /// The object changed between two looks at it.
    Moved,
}

struct Write<'a> {
    panel: &'a Panel,
    subject: &'a Subject<'a>,
    head: &'a Head,
    resource: &'a Resource,
    next: &'a Next,
}

impl Panel {
    pub async fn admit(
        &self,
        subject: &Subject<'_>,
        head: &Head,
        content: Body,
        next: &Next,
    ) -> Result<Response, Status> {
        let Some(resource) = head.info.resource().filter(|_| self.validates() || self.choices.is_some())
        else {
            return next(head.with_body(content)).await;
        };
        if resource.ambiguous {
            return Err(Status::bad_request("the path has an empty, . or .. segment"));
        }
        if resource.verb == Verb::DeleteCollection {
            let message =
                "an admission rule judges each deletion of this type, so delete its objects one at a time";
            return Err(Status::new(StatusCode::METHOD_NOT_ALLOWED, message));
        }
        let (write, content) =
            (Write { panel: self, subject, head, resource, next }, read_body(content).await?);
        for attempt in 0..ATTEMPTS {
            let outcome = match resource.verb {
                Verb::Delete => write.delete(content.clone()).await,
                _ => write.store(content.clone()).await,
            };
            match outcome {
                Ok(answer) => return Ok(answer),
                Err(Halt::Answer(answer)) => return Ok(*answer),
                Err(Halt::Failure(status)) => return Err(status),
                Err(Halt::Moved) => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..10 << attempt))).await
                }
            }
        }
        Err(conflict("the object kept changing while vwproxy's admission checked it; try again"))
    }
}

impl Write<'_> {
    async fn store(&self, content: Bytes) -> Result<Response, Halt> {
        let is_post = self.resource.verb == Verb::Create;
        if is_post && self.panel.choices.is_none() {
            let (_, object) = self.rehearse(self.head, content.clone()).await?;
            let warnings = self.judge(Operation::Create, object, Value::Null).await?;
            return self.send(self.head, content, &warnings, false).await;
        }
        let mut payload = Payload::read(&self.head.media_type(), content)?;
        let needs_old = !is_post && (self.panel.choices.is_some() || self.panel.reads("oldObject", None));
        let old = match needs_old {
            true => self.old().await,
            false => Ok(Value::Null),
        };
        let is_filled = old.as_ref().map_err(Clone::clone).and_then(|old| self.fill_class(&mut payload, old));
        let (head, content) = self.encode(&payload);
        let (old, is_filled) = match (old, is_filled) {
            (Ok(old), Ok(is_filled)) => (old, is_filled),
            // Only a caller who may write learns why not.
            (Err(refusal), _) | (_, Err(refusal)) => {
                return Err(match self.rehearse(&head, content).await {
                    Err(Halt::Answer(answer)) if matches!(answer.status().as_u16(), 400 | 422) => {
                        refusal.into()
                    }
                    Err(halt) => halt,
                    Ok(_) => refusal.into(),
                });
            }
        };
        if !self.panel.validates() && (is_post || !is_filled) {
            return self.send(&head, content, &[], false).await;
        }

        let (code, object) = self.rehearse(&head, content.clone()).await?;
        let operation =
            if is_post || code == StatusCode::CREATED { Operation::Create } else { Operation::Update };
        // A dry run leaves the version as it found it.
        let field = |object: &Value, key: &str| {
            object["metadata"][key].as_str().filter(|_| operation == Operation::Update).map(str::to_owned)
        };
        let (version, uid) = (field(&object, "resourceVersion"), field(&object, "uid"));
        if needs_old && (old["metadata"]["resourceVersion"].as_str() != version.as_deref()) {
            return Err(Halt::Moved);
        }
        let changes_nothing = is_filled && object == old;
        let warnings = self.judge(operation, object, old).await?;
        // kcp would still give the claim a new version, the first time.
        if changes_nothing {
            return self.send(&head.with_parameter("dryRun", "All")?, content, &warnings, false).await;
        }
        if is_post || self.head.is_dry_run() {
            return self.send(&head, content, &warnings, false).await;
        }
        payload.require(&Precondition {
            resource_version: version.as_deref().unwrap_or(NO_VERSION),
            uid: uid.as_deref(),
        })?;
        self.send(&head, payload.write().1, &warnings, true).await
    }

    /// With no dry run: there is no resulting object, and a server ignores `?dryRun` beside DeleteOptions.
    async fn delete(&self, content: Bytes) -> Result<Response, Halt> {
        if let Some(review) =
            self.head.review(self.subject.workspace, Attributes::of(self.resource, &self.head.info.query))
        {
            self.subject.catalog.reviews.authorize(&review).await?;
        }
        let (old, Resource { group, resource, name, .. }) = (self.old().await?, self.resource);
        let Some(version) = old["metadata"]["resourceVersion"].as_str().map(str::to_owned) else {
            return Err(Status::object_not_found(group, resource, name.as_deref().unwrap_or_default()).into());
        };
        let (head, content, required) = if content.is_empty() {
            let required = self.head.info.query.get("resourceVersion").map(str::to_owned);
            (self.head.with_parameter("resourceVersion", &version)?, content, required)
        } else {
            let mut options = Payload::read(&self.head.media_type(), content)?;
            let required = options.require_for_deletion(&version)?;
            let (head, content) = self.encode(&options);
            (head, content, required)
        };
        if required.is_some_and(|required| required != version) {
            return Err(conflict(
                "the resourceVersion in the precondition is not the object's; it has been modified",
            )
            .into());
        }
        let warnings = self.judge(Operation::Delete, Value::Null, old).await?;
        self.send(&head, content, &warnings, true).await
    }

    /// Returns whether it has changed the payload.
    fn fill_class(&self, payload: &mut Payload, old: &Value) -> Result<bool, Status> {
        let Some(choices) = &self.panel.choices else { return Ok(false) };
        let (mut new, mut written) = (old.clone(), &Value::Null);
        match &*payload {
            Payload::Apply(applied)
                if choices.is_left_to_others(
                    applied,
                    old,
                    self.head.info.query.get("fieldManager").unwrap_or_default(),
                ) =>
            {
                return Ok(false);
            }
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
            // The server refuses these: there is nothing to patch, or a custom resource does not take the form.
            _ => return Ok(false),
        }
        let refusal = |cause: Cause| {
            self.attempt(Operation::Update, new.clone(), Value::Null, Value::Null).refusal(&[cause])
        };
        let Some(fill) = choices.decide(&new, old, written).map_err(refusal)? else { return Ok(false) };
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

    /// The stored object, or null. A caller who may write need not be allowed to get.
    async fn old(&self) -> Result<Value, Status> {
        let path = self.head.uri.path();
        let mut found = read(self.head.at(Method::GET, path)?.ask(self.next, Bytes::new()).await?).await;
        let is_forbidden =
            |found: &Result<Value, Error>| found.as_ref().is_err_and(|error| error.code() == Some(403));
        if is_forbidden(&found) && self.resource.verb == Verb::Patch {
            let mut nothing = self.head.at(Method::PATCH, &format!("{path}?dryRun=All"))?;
            nothing
                .headers
                .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/merge-patch+json"));
            found = read(nothing.ask(self.next, "{}".into()).await?).await;
        }
        if is_forbidden(&found) && self.head.info.service.is_none() {
            let (Resource { namespace, name, subresource, .. }, backend) =
                (self.resource, &self.head.backend);
            let below: String =
                name.iter().chain(subresource).map(|segment| format!("/{}", escape(segment))).collect();
            let url = backend
                .url(self.subject.workspace, &(self.resource.collection(namespace.as_deref()) + &below));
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

    /// The answer's code, and the object that the write would store.
    async fn rehearse(&self, head: &Head, content: Bytes) -> Result<(StatusCode, Value), Halt> {
        let answer = head.with_parameter("dryRun", "All")?.ask(self.next, content).await?;
        match answer.status() {
            code if code.is_success() => Ok((code, read(answer).await.map_err(Status::from)?)),
            _ => Err(Halt::Answer(Box::new(answer))),
        }
    }

    /// Gives the warnings.
    async fn judge(&self, operation: Operation, object: Value, old: Value) -> Result<Vec<String>, Halt> {
        let mut user = json!({});
        if self.panel.reads("request", Some("userInfo")) {
            let asked =
                user_info(Caller::of(&self.head.headers).headers, &self.head.backend, self.subject.workspace)
                    .await;
            user = asked.map_err(|error| {
                Status::unavailable(format!("vwproxy's admission cannot tell who you are: {error}"))
            })?;
        }
        match self.panel.validate(self.subject, self.attempt(operation, object, old, user)).await? {
            (Ok(()), warnings) => Ok(warnings),
            (Err(refusal), warnings) => {
                Err(Halt::Answer(Box::new(with_warnings(refusal.into_response(), &warnings))))
            }
        }
    }

    fn attempt(&self, operation: Operation, object: Value, old: Value, user: Value) -> Attempt {
        let Resource { group, version, resource, subresource, namespace, name, .. } = self.resource;
        let it = if object.is_null() { &old } else { &object };
        let api_version = it["apiVersion"].as_str().unwrap_or_default();
        let (kind_group, kind_version) = api_version.split_once('/').unwrap_or(("", api_version));
        let request = json!({
            "operation": operation,
            "kind": {"group": kind_group, "version": kind_version, "kind": it["kind"]},
            "resource": {"group": group, "version": version, "resource": resource},
            "subResource": subresource.as_deref().unwrap_or_default(),
            "name": name.as_deref().or(it["metadata"]["name"].as_str()).unwrap_or_default(),
            "namespace": namespace.as_deref().unwrap_or_default(),
            "userInfo": user,
        });
        Attempt { operation, request, object, old }
    }

    fn encode(&self, payload: &Payload) -> (Head, Bytes) {
        let (mut head, (media_type, content)) = (self.head.clone(), payload.write());
        head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
        (head, content)
    }

    async fn send(
        &self,
        head: &Head,
        content: Bytes,
        warnings: &[String],
        is_conditional: bool,
    ) -> Result<Response, Halt> {
        match (self.next)(head.with_body(body::full(content))).await? {
            // If the conflict is the caller's own, the next dry run says so.
            answer if is_conditional && answer.status() == StatusCode::CONFLICT => Err(Halt::Moved),
            answer => Ok(with_warnings(answer, warnings)),
        }
    }
}

async fn read(response: Response) -> Result<Value, Error> {
    let (head, content) = response.into_parts();
    let text = Chunks::new(&head.headers, content).collect().await?;
    match head.status.is_success() {
        true => Ok(serde_json::from_slice(&text).map_err(Malformed::from)?),
        false => Err(Error::refusal(head.status, &text)),
    }
}

fn with_warnings(mut response: Response, warnings: &[String]) -> Response {
    warnings.iter().for_each(|warning| warn(response.headers_mut(), warning));
    response
}

fn conflict(message: &str) -> Status {
    Status::new(StatusCode::CONFLICT, message)
}

impl From<Status> for Halt {
    fn from(status: Status) -> Self {
        Self::Failure(status)
    }
}
