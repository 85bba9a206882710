//! Field validation of a body that repeats a key. Admission forwards the body as it has read it, with each key
//! once, so the server sees the original in a dry run.

use http::{HeaderValue, header};

use crate::{
    api::{Response, Status, body, payload::may_repeat_a_key},
    exchange::{Exchange, Next, Reply, open},
};

/// Returns the server's warnings about the buffered body, or its refusal under `fieldValidation=Strict`.
pub async fn validate(exchange: &Exchange, next: &Next) -> Result<Reply<Vec<HeaderValue>>, Status> {
    let original = exchange.buffered_body();
    if !may_repeat_a_key(&exchange.media_type(), &original) {
        return Ok(Reply::Success(Vec::new()));
    }
    let dry_run = exchange.with_body(original).with_parameter("dryRun", "All")?.accepting_json();
    let (head, chunks) = open(next.run(dry_run).await?);
    let text = chunks.collect().await?;
    // Any other refusal may be for want of a field that admission has yet to fill in.
    if !head.status.is_success() && memchr::memmem::find(&text, b"strict decoding").is_some() {
        return Ok(Reply::Other(Response::from_parts(head, body::full(text))));
    }
    Ok(Reply::Success(head.headers.get_all(header::WARNING).iter().cloned().collect()))
}

pub fn add_warnings(mut response: Response, warnings: Vec<HeaderValue>) -> Response {
    for warning in warnings {
        if !response.headers().get_all(header::WARNING).iter().any(|other| *other == warning) {
            response.headers_mut().append(header::WARNING, warning);
        }
    }
    response
}
