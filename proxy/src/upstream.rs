//! The HTTP client for API servers, and the list and watch loop on top of it. It knows nothing of workspaces.

mod client;
mod credentials;
mod dial;
mod http2;
pub mod kubeconfig;
mod login;
mod pool;
mod reader;
pub mod reflector;
mod sender;

use std::time::Duration;

pub use client::Client;
#[cfg(test)]
pub use client::InMemory;
pub use dial::tune;
use http::StatusCode;
pub use login::{Login, Renewal};
pub use reader::{Chunks, Reader};
pub use sender::Role;

use crate::{api::Status, rewrite::Malformed};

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
    Refused { code: StatusCode, message: String },
    #[error("the server's answer is unusable: {0}")]
    Malformed(#[from] Malformed),
}

impl Error {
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
        let message = status["message"].as_str().unwrap_or(text.trim()).chars().take(1024).collect();
        Self::Refused { code: own_code.unwrap_or(code), message }
    }
}

/// Converts the failure of a caller's own request. A request that the server never processed gets 503, which
/// invites a retry. One that it may have processed gets 502.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreachable(_) | Error::NotProcessed(_) => Self::unavailable(format!("vwproxy {error}")),
            Error::Refused { code, message } => Self::new(code, message),
            _ => Self::new(StatusCode::BAD_GATEWAY, format!("vwproxy: {error}")),
        }
    }
}

async fn with_timeout<T>(limit: Duration, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let timed_out = || Err(Error::Broken(format!("the server did not answer within {limit:?}")));
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| timed_out())
}

/// Formats an error with all its causes, which hyper and rustls leave out of `Display`.
fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut messages: Vec<String> =
        std::iter::successors(Some(error), |e| e.source()).map(|e| e.to_string()).collect();
    messages.dedup_by(|cause, outer| outer.contains(cause.as_str()));
    messages.join(": ")
}
