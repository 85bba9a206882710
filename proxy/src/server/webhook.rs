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

/// The size limit of an AdmissionReview: enough for `object` and `oldObject`, with JSON escapes.
const MAX_REVIEW_BYTES: usize = 8 << 20;
const BUFFERED_BYTES: usize = 32 << 20;
/// The memory budget for reviews. It is separate from the API port's, where a buffered write can wait for a review.
static REVIEWS: LazyLock<BodyBudget> = LazyLock::new(|| BodyBudget::new(BUFFERED_BYTES, BUFFERED_BYTES));
/// Shorter than the `timeoutSeconds` that `vwproxy webhook` prints, so that the API server gets the proxy's error.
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
