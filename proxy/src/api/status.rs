//! The Kubernetes `Status` object, in which the proxy reports its own errors.

use http::{StatusCode, header};
use serde_json::{Value, json};

use super::{Response, body, json_response, qualified_resource};

/// A Kubernetes `Status` failure. Its code is also the HTTP code.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Status {
    pub code: StatusCode,
    pub message: String,
    details: Option<Box<Value>>,
}

/// What is wrong with one field of an object.
#[derive(Clone, Debug, PartialEq, serde::Serialize, thiserror::Error)]
#[error("{field}: {message}")]
pub struct Cause {
    pub reason: &'static str,
    pub message: String,
    pub field: String,
}

impl Cause {
    pub fn invalid(field: &str, message: String) -> Self {
        Self { reason: "FieldValueInvalid", message, field: field.to_owned() }
    }
}

impl Status {
    pub fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), details: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(why: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, format!("Unauthorized: {why}"))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, message)
    }

    /// A 422 in the format of the API server's validation errors, which kubectl prints field by field.
    pub fn invalid_object(group: &str, kind: &str, name: &str, causes: &[Cause]) -> Self {
        let all = causes.iter().map(Cause::to_string).collect::<Vec<_>>().join(", ");
        let all = if causes.len() > 1 { format!("[{all}]") } else { all };
        let message = format!("{} {name:?} is invalid: {all}", qualified_resource(group, kind));
        let details = json!({"name": name, "group": group, "kind": kind, "causes": causes});
        Self { details: Some(Box::new(details)), ..Self::invalid(message) }
    }

    /// The API server's exact 404 for an unknown resource.
    pub fn no_such_resource() -> Self {
        let status = Self::new(StatusCode::NOT_FOUND, "the server could not find the requested resource");
        Self { details: Some(Box::new(json!({}))), ..status }
    }

    /// A 410, which tells a client to list again.
    pub fn expired(message: impl Into<String>) -> Self {
        Self::new(StatusCode::GONE, message)
    }

    /// A 503. Use it only if the request had no effect, since clients retry it.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message).retry_after(1)
    }

    /// A 429 with a random `Retry-After`, so that clients that were throttled together do not retry together.
    pub fn too_many(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).retry_after(fastrand::u8(1..=3))
    }

    /// Raises `Retry-After` to what upstream has asked for.
    pub fn not_before(self, delay: std::time::Duration) -> Self {
        let own = self.details.as_ref().and_then(|details| details["retryAfterSeconds"].as_u64());
        match u8::try_from(delay.as_secs()) {
            Ok(seconds) if own.is_some_and(|own| own < seconds.into()) => self.retry_after(seconds),
            _ => self,
        }
    }

    fn retry_after(self, seconds: u8) -> Self {
        Self { details: Some(Box::new(json!({"retryAfterSeconds": seconds}))), ..self }
    }

    /// The API server's exact 404 for a missing object.
    pub fn object_not_found(group: &str, resource: &str, name: &str) -> Self {
        let message = format!("{} {name:?} not found", qualified_resource(group, resource));
        Self::new(StatusCode::NOT_FOUND, message).about(group, resource, Some(name))
    }

    /// Names the resource or object that the failure concerns.
    pub fn about(mut self, group: &str, resource: &str, name: Option<&str>) -> Self {
        let fields = [("name", name.unwrap_or_default()), ("group", group), ("kind", resource)];
        let details = fields.into_iter().filter(|(_, value)| !value.is_empty());
        self.details = Some(Box::new(details.collect()));
        self
    }

    fn reason(&self) -> &'static str {
        match self.code.as_u16() {
            400 | 431 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            406 => "NotAcceptable",
            408 | 504 => "Timeout",
            409 => "Conflict",
            410 => "Expired",
            413 => "RequestEntityTooLarge",
            415 => "UnsupportedMediaType",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            _ => "InternalError",
        }
    }

    pub fn to_json(&self) -> String {
        self.to_value().to_string()
    }

    pub fn to_value(&self) -> Value {
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message, "reason": self.reason(),
        });
        if let Some(details) = &self.details {
            status["details"] = (**details).clone();
        }
        status["code"] = self.code.as_u16().into();
        status
    }

    /// The ERROR event that ends a watch.
    pub fn to_event(&self) -> String {
        format!("{{\"type\":\"ERROR\",\"object\":{}}}\n", self.to_json())
    }

    /// A 200 watch response with this error as its only event, since some clients retry an HTTP 410 forever.
    pub fn into_watch_response(self) -> Response {
        json_response(body::full(self.to_event()))
    }

    pub fn into_response(self) -> Response {
        let mut response = json_response(body::full(self.to_json() + "\n"));
        *response.status_mut() = self.code;
        if matches!(self.code.as_u16(), 429 | 503) {
            let seconds = self.details.and_then(|details| details["retryAfterSeconds"].as_u64());
            response.headers_mut().insert(header::RETRY_AFTER, seconds.unwrap_or(1).into());
        }
        response
    }
}
