//! One identity at one server: its TLS settings and its credentials, which a reload replaces in place.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use kube_client::Config;

use super::{credentials::Credentials, dial::Tls};
use crate::digest::{self, Digest};

/// Shared by the clients of that server and of all its shards.
pub struct Login(ArcSwap<Material>);

pub(super) struct Material {
    /// Replaced only if it has changed, since its connections go with it.
    pub tls: Arc<Tls>,
    pub credentials: Credentials,
    /// Of all that `tls` and `credentials` were made from.
    digests: [Digest; 2],
}

/// New material, which takes effect only if the rest of a reload does.
pub struct Renewal(Arc<Login>, Material);

impl Login {
    /// `shard_roots` are CAs that this server's shards may have, beside its own.
    pub async fn new(config: &Config, shard_roots: &[Vec<u8>]) -> Result<Arc<Self>> {
        let material = Material {
            credentials: Credentials::new(config).await?,
            tls: Arc::new(Tls::new(config, shard_roots)?),
            digests: digests(config, shard_roots)?,
        };
        Ok(Arc::new(Self(ArcSwap::from_pointee(material))))
    }

    /// `None` if nothing has changed.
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
        Ok(Some(Renewal(self.clone(), Material { tls, credentials, digests })))
    }

    pub(super) fn current(&self) -> Arc<Material> {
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

/// A plugin's environment is in hash maps, whose order changes with each read.
fn sorted(value: &impl serde::Serialize) -> Result<String> {
    let mut value = serde_json::to_value(value)?;
    value.sort_all_objects();
    Ok(value.to_string())
}
