//! The certificate of one connection, and what it was last found to prove.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use rustls::pki_types::CertificateDer;

use super::user::RelayedUser;
use crate::sync::lock;

/// How often an open connection's certificate is verified again.
pub const REVERIFY_INTERVAL: Duration = Duration::from_secs(10);

/// The chain that a client presented. The handshake proves only that the client has the private key.
pub struct ClientCertificate {
    chain: Vec<CertificateDer<'static>>,
    /// With the ID of the authenticator that gave it, and its time.
    last: Mutex<Option<(u64, Instant, Verdict)>>,
}

#[derive(Clone)]
pub(super) struct Verdict {
    pub is_trusted_proxy: bool,
    /// The user in the certificate, or why there is none.
    pub user: Result<RelayedUser, String>,
}

impl ClientCertificate {
    pub fn new(chain: &[CertificateDer<'static>]) -> Self {
        Self { chain: chain.to_vec(), last: Mutex::default() }
    }

    /// Called for each request, since a connection can outlive a certificate or a CA.
    pub(super) fn verdict(
        &self,
        authenticator: u64,
        verify: impl FnOnce(&[CertificateDer<'_>]) -> Verdict,
    ) -> Verdict {
        let mut last = lock(&self.last);
        last.take_if(|(by, since, _)| *by != authenticator || since.elapsed() >= REVERIFY_INTERVAL);
        last.get_or_insert_with(|| (authenticator, Instant::now(), verify(&self.chain))).2.clone()
    }
}
