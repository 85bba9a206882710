//! The HTTP client for API servers, and the list and watch loop on top of it. It knows nothing of workspaces.

mod client;
mod credentials;
mod dial;
mod http2;
pub mod kubeconfig;
mod login;
mod plugin;
mod pool;
mod reader;
pub mod reflector;
mod retry;
mod sender;

use std::time::Duration;

use anyhow::Context;
pub use client::Client;
#[cfg(test)]
pub use client::InMemory;
pub use dial::tune;
use futures_util::FutureExt;
use http::{HeaderValue, StatusCode};
pub use login::{Login, Renewal};
pub use reader::{Chunks, Reader};
pub use retry::Backoff;
pub use sender::Role;

use crate::{api::Status, rewrite::Malformed};

/// A longer `Retry-After` is cut to this, so that one wrong header cannot stop a watch for good.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The server did not get the request.
    #[error("{0}")]
    Unreachable(String),
    /// The server did not process the request, because the connection was closing. A retry on another
    /// connection may succeed at once.
    #[error("{0}")]
    NotProcessed(String),
    /// The request failed in a way that leaves open whether the server acted on it.
    #[error("{0}")]
    Broken(String),
    /// The server responded with an error status.
    #[error("{message} ({code})")]
    Refused { code: StatusCode, message: String, retry_after: Duration },
    #[error("the server's answer is unusable: {0}")]
    Malformed(#[from] Malformed),
}

impl Error {
    pub fn refused(code: StatusCode, message: impl Into<String>) -> Self {
        Self::Refused { code, message: message.into(), retry_after: Duration::ZERO }
    }

    /// How long the server has asked not to be tried again.
    pub fn retry_after(&self) -> Duration {
        if let Self::Refused { retry_after, .. } = self { *retry_after } else { Duration::ZERO }
    }

    /// Whether the same request may succeed later: the server is unreachable, overloaded or failing.
    pub fn is_temporary(&self) -> bool {
        match self {
            Self::Refused { code, .. } => code.is_server_error() || *code == StatusCode::TOO_MANY_REQUESTS,
            Self::Malformed(malformed) => *malformed == Malformed::Truncated,
            _ => true,
        }
    }

    fn with_retry_after(mut self, seconds: Option<u64>) -> Self {
        if let (Self::Refused { retry_after, .. }, Some(seconds)) = (&mut self, seconds) {
            *retry_after = MAX_RETRY_AFTER.min(Duration::from_secs(seconds));
        }
        self
    }

    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(code.as_u16()),
            _ => None,
        }
    }

    /// Builds an error from the body of a failed response, or from the object of an ERROR event. If that is a
    /// `Status` with a code, its code replaces `code`.
    pub fn refusal(code: StatusCode, body: &[u8]) -> Self {
        let status: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let own_code =
            status["code"].as_u64().and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        let text = String::from_utf8_lossy(body);
        let message =
            status["message"].as_str().unwrap_or(text.trim()).chars().take(1024).collect::<String>();
        Self::refused(own_code.unwrap_or(code), message)
            .with_retry_after(status["details"]["retryAfterSeconds"].as_u64())
    }
}

/// Converts the failure of a caller's own request. A request that the server never processed gets 503, which
/// invites a retry. One that it may have processed gets 502.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreachable(_) | Error::NotProcessed(_) => Self::unavailable(format!("vwproxy {error}")),
            Error::Refused { code, message, .. } => Self::new(code, message),
            _ => Self::new(StatusCode::BAD_GATEWAY, format!("vwproxy: {error}")),
        }
    }
}

impl From<Malformed> for Status {
    fn from(malformed: Malformed) -> Self {
        Error::from(malformed).into()
    }
}

fn bearer(token: &str) -> anyhow::Result<HeaderValue> {
    let value = HeaderValue::try_from(format!("Bearer {token}"));
    let mut value =
        value.ok().context("the token has a line break or another character that HTTP forbids")?;
    value.set_sensitive(true);
    Ok(value)
}

/// Not an `async fn`, whose future would hold `work` twice.
fn with_timeout<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> impl Future<Output = Result<T, Error>> {
    let timed_out = move |_| Err(Error::Broken(format!("the server did not answer within {limit:?}")));
    tokio::time::timeout(limit, work).map(move |outcome| outcome.unwrap_or_else(timed_out))
}

/// Formats an error with all its causes, which hyper and rustls leave out of `Display`.
fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut messages: Vec<String> =
        std::iter::successors(Some(error), |e| e.source()).map(|e| e.to_string()).collect();
    messages.dedup_by(|cause, outer| outer.contains(cause.as_str()));
    messages.join(": ")
}
