//! Talks to API servers. Knows no workspaces.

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
    /// Nor here, but another connection may work at once: this one was closing.
    #[error("{0}")]
    TurnedAway(String),
    /// The server may have acted on the request.
    #[error("{0}")]
    Broken(String),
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

    /// Reads an error body or an ERROR event's object, whose own code wins.
    pub fn refusal(code: StatusCode, body: &[u8]) -> Self {
        let status: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let own_code =
            status["code"].as_u64().and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        let text = String::from_utf8_lossy(body);
        let message = status["message"].as_str().unwrap_or(text.trim()).chars().take(1024).collect();
        Self::Refused { code: own_code.unwrap_or(code), message }
    }
}

/// For a caller's own request. Only one that was never received invites a retry.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreachable(_) | Error::TurnedAway(_) => Self::unavailable(format!("vwproxy {error}")),
            Error::Refused { code, message } => Self::new(code, message),
            _ => Self::new(StatusCode::BAD_GATEWAY, format!("vwproxy: {error}")),
        }
    }
}

/// An error with its causes, which hyper and rustls keep out of `Display`.
fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut messages: Vec<String> =
        std::iter::successors(Some(error), |e| e.source()).map(|e| e.to_string()).collect();
    messages.dedup_by(|cause, outer| outer.contains(cause.as_str()));
    messages.join(": ")
}
