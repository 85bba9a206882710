//! One identity at one server: its TLS settings and its credentials, which a reload replaces in place.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use arc_swap::ArcSwap;
use kube_client::Config;
use rustls::sign::CertifiedKey;
use tokio::time::Instant;

use super::{
    Error,
    credentials::Credentials,
    dial::Tls,
    plugin::{NoCredential, Plugin},
};
use crate::{
    digest::{self, Digest},
    sync::lock,
};

/// The clients of a server and of all its shards share one login, so a renewal reaches them all.
pub struct Login {
    state: ArcSwap<LoginState>,
    /// The plugin of a renewal that has not succeeded. Holding it keeps a late answer for the next attempt.
    candidate: Mutex<Option<Arc<Plugin>>>,
}

pub(super) struct LoginState {
    /// A renewal replaces this only if the TLS settings changed, since new settings need new connections.
    pub tls: Arc<Tls>,
    pub credentials: Credentials,
    /// The latest certificate from a plugin, and `tls` with that certificate.
    certified: Mutex<Option<(Arc<CertifiedKey>, Arc<Tls>)>>,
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
            certified: Mutex::default(),
            digests: digests(config, shard_roots)?,
        };
        Ok(Arc::new(Self { state: ArcSwap::from_pointee(state), candidate: Mutex::default() }))
    }

    /// Runs the user's plugin, if there is one, and fails if it fails before `deadline`.
    pub async fn try_plugin(&self, deadline: Instant) -> Result<()> {
        let current = self.current();
        let Some(plugin) = current.credentials.plugin() else { return Ok(()) };
        match plugin.first_answer(deadline).await {
            Err(failure @ NoCredential::Failed { .. }) => Err(failure.into()),
            Ok(()) | Err(NoCredential::Waiting { .. }) => Ok(()),
        }
    }

    /// Prepares a change to the settings in `config`. Returns `None` if they are unchanged. A new plugin must
    /// answer before `deadline`, so that one that hangs does not replace a working credential.
    pub async fn renewal(
        self: &Arc<Self>,
        config: &Config,
        shard_roots: &[Vec<u8>],
        deadline: Instant,
    ) -> Result<Option<Renewal>> {
        let (current, digests) = (self.current(), digests(config, shard_roots)?);
        let _earlier_candidate = lock(&self.candidate).take();
        if digests == current.digests {
            return Ok(None);
        }
        let credentials = Credentials::new(config).await?;
        if let Some(plugin) = credentials.plugin()
            && !current.credentials.plugin().is_some_and(|in_use| Arc::ptr_eq(in_use, plugin))
        {
            *lock(&self.candidate) = Some(plugin.clone());
            plugin.first_answer(deadline).await?;
        }
        let tls = match digests[0] == current.digests[0] {
            true => current.tls.clone(),
            false => Arc::new(Tls::new(config, shard_roots)?),
        };
        Ok(Some(Renewal(self.clone(), LoginState { tls, credentials, certified: Mutex::default(), digests })))
    }

    pub(super) fn current(&self) -> Arc<LoginState> {
        self.state.load_full()
    }
}

impl LoginState {
    /// The TLS settings that present a plugin's certificate. They stay the same while the certificate does.
    pub fn tls_with(&self, certificate: &Arc<CertifiedKey>) -> Result<Arc<Tls>, Error> {
        let mut certified = lock(&self.certified);
        if let Some((_, tls)) = certified.as_ref().filter(|(known, _)| Arc::ptr_eq(known, certificate)) {
            return Ok(tls.clone());
        }
        let tls = self.tls.presenting(certificate);
        let tls = tls.map_err(|error| Error::Unreachable(format!("cannot use its certificate: {error}")))?;
        Ok(certified.insert((certificate.clone(), Arc::new(tls))).1.clone())
    }
}

impl Renewal {
    pub fn apply(self) {
        self.0.state.store(Arc::new(self.1));
    }
}

fn digests(config: &Config, shard_roots: &[Vec<u8>]) -> Result<[Digest; 2]> {
    let mut user = config.auth_info.clone();
    // A plugin's details of the cluster are not serialized with the user.
    let cluster = user.exec.as_ref().map(|exec| (&exec.cluster, config.disable_compression));
    let credentials = sorted(&(&user, cluster))?;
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
