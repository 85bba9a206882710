//! Serves a request on `admission.webhook.address`.

use std::{sync::LazyLock, time::Duration};

use http::{Method, StatusCode};
use tokio::time::timeout;

use crate::{
    api::{Request, Response, Status, body, json_response},
    exchange::BodyBudget,
    pipeline::Pipeline,
    policy::admission::webhook::Hook,
};

/// Enough for an object and its old state, with their escapes.
const MAX_REVIEW_BYTES: usize = 8 << 20;
const BUFFERED_BYTES: usize = 32 << 20;
/// Apart from the API port's budget, since a write that is buffered there can cause a review here.
static REVIEWS: LazyLock<BodyBudget> = LazyLock::new(|| BodyBudget::new(BUFFERED_BYTES, BUFFERED_BYTES));
/// Less than the `timeoutSeconds` that `vwproxy webhook` prints.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(12);

pub async fn handle(pipeline: &Pipeline, request: Request) -> Response {
    let (generation, (head, review)) = (pipeline.current(), request.into_parts());
    let responding = async {
        let hook = Hook::at(head.uri.path(), &generation.config)?;
        if head.method != Method::POST {
            return Err(Status::new(StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview"));
        }
        let review = REVIEWS.read("", review, MAX_REVIEW_BYTES).await?;
        hook.respond(&generation.rules.admission, &generation.services.workspaces, &review).await
    };
    let timed_out = |_| {
        Err(Status::unavailable(format!("vwproxy could not answer the review within {REVIEW_TIMEOUT:?}")))
    };
    let review = timeout(REVIEW_TIMEOUT, responding).await.unwrap_or_else(timed_out);
    review.map_or_else(Status::into_response, |review| json_response(body::full(review.to_string())))
}
