//! `timeouts`.

use schemars::JsonSchema;
use serde::Deserialize;

/// Timeouts for connections and requests. None of them ends a healthy watch.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Timeouts {
    /// How long a new connection's TLS handshake may take, and then its first request's headers.
    #[schemars(range(min = 1, max = 3_600))]
    pub header_seconds: u64,
    /// How long to wait for more of a request's body.
    #[schemars(range(min = 1, max = 3_600))]
    pub body_seconds: u64,
    /// A connection with no open request is closed after this long.
    #[schemars(range(min = 1, max = 86_400))]
    pub idle_seconds: u64,
    /// How long to wait for a response's headers, and for more of its body unless it is a watch or a log.
    #[schemars(range(min = 1, max = 3_600))]
    pub answer_seconds: u64,
    /// How long a client may leave a response unread.
    #[schemars(range(min = 1, max = 3_600))]
    pub unread_seconds: u64,
    /// How long open requests have to finish after SIGTERM. Watches are ended within this time.
    #[schemars(range(min = 1, max = 3_600))]
    pub shutdown_seconds: u64,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            header_seconds: 10,
            body_seconds: 30,
            // Longer than client-go keeps an idle connection, so that the client is the one to close it.
            idle_seconds: 120,
            // Just over the API server's own request timeout.
            answer_seconds: 65,
            unread_seconds: 60,
            shutdown_seconds: 25,
        }
    }
}
