//! A request to `admission.webhook.address`.

use std::time::Duration;

use http::{Method, StatusCode};
use tokio::{sync::Semaphore, time::timeout};

use super::App;
use crate::{
    admission::webhook::Hook,
    api::{Request, Response, Status, body, json_response},
    call::read_up_to,
};

/// An object and its old state, and room for their escapes.
const MAX_REVIEW: usize = 8 << 20;
/// Anyone who reaches the port can send a review, so few are held at once.
static TURNS: Semaphore = Semaphore::const_new(32);
/// Within the timeoutSeconds that `vwproxy webhook` prints.
const PATIENCE: Duration = Duration::from_secs(12);

pub async fn handle(app: &App, request: Request) -> Response {
    let (generation, (head, content)) = (app.current(), request.into_parts());
    let answer = async {
        let hook = Hook::at(head.uri.path(), &generation.config)?;
        if head.method != Method::POST {
            return Err(Status::new(StatusCode::METHOD_NOT_ALLOWED, "POST an AdmissionReview"));
        }
        let _turn = TURNS.acquire().await;
        let review = read_up_to(content, MAX_REVIEW).await?;
        hook.answer(&generation.admission, &generation.replicas.catalog, &generation.config, &review).await
    };
    match timeout(PATIENCE, answer).await {
        Ok(Ok(review)) => json_response(body::full(review.to_string())),
        Ok(Err(status)) => status.into_response(),
        Err(_) => Status::unavailable(format!("vwproxy could not answer the review within {PATIENCE:?}"))
            .into_response(),
    }
}
