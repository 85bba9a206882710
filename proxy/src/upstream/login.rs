//! One identity at one server: its TLS settings and its credentials, which a reload replaces in place.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use kube_client::Config;

use super::{credentials::Credentials, dial::Tls};
use crate::digest::{self, Digest};

/// The clients of a server and of all its shards share one login, so a renewal reaches them all.
pub struct Login(ArcSwap<LoginState>);

pub(super) struct LoginState {
    /// A renewal replaces this only if the TLS settings changed, since new settings need new connections.
    pub tls: Arc<Tls>,
    pub credentials: Credentials,
    /// The digests of the settings that `tls` and `credentials` were built from, to detect a change.
    digests: [Digest; 2],
}

/// New settings for a login. They take effect on `apply`, which is called only if the whole reload succeeds.
pub struct Renewal(Arc<Login>, LoginState);

impl Login {
    /// Creates the login of a kubeconfig's user. `shard_roots` are further CAs to trust for the server's
    /// shards.
    pub async fn new(config: &Config, shard_roots: &[Vec<u8>]) -> Result<Arc<Self>> {
        let state = LoginState {
            credentials: Credentials::new(config).await?,
            tls: Arc::new(Tls::new(config, shard_roots)?),
            digests: digests(config, shard_roots)?,
        };
        Ok(Arc::new(Self(ArcSwap::from_pointee(state))))
    }

    /// Prepares a change to the settings in `config`. Returns `None` if they are unchanged.
    pub async fn renewal(
        self: &Arc<Self>,
        config: &Config,
        shard_roots: &[Vec<u8>],
    ) -> Result<Option<Renewal>> {
        let (current, digests) = (self.current(), digests(config, shard_roots)?);
        if digests == current.digests {
            return Ok(None);
        }
        let credentials = Credentials::new(config).await?;
        let tls = match digests[0] == current.digests[0] {
            true => current.tls.clone(),
            false => Arc::new(Tls::new(config, shard_roots)?),
        };
        Ok(Some(Renewal(self.clone(), LoginState { tls, credentials, digests })))
    }

    pub(super) fn current(&self) -> Arc<LoginState> {
        self.0.load_full()
    }
}

impl Renewal {
    pub fn apply(self) {
        self.0.0.store(Arc::new(self.1));
    }
}

fn digests(config: &Config, shard_roots: &[Vec<u8>]) -> Result<[Digest; 2]> {
    let mut user = config.auth_info.clone();
    let credentials = sorted(&user)?;
    user.token = None;
    let server = (&config.root_cert, shard_roots, &config.tls_server_name, config.accept_invalid_certs);
    Ok([digest::of([sorted(&(user, server))?]), digest::of([credentials])])
}

/// Serializes `value` with sorted keys. An exec plugin's environment is kept in hash maps, whose order
/// differs each time the file is read.
fn sorted(value: &impl serde::Serialize) -> Result<String> {
    let mut value = serde_json::to_value(value)?;
    value.sort_all_objects();
    Ok(value.to_string())
}
