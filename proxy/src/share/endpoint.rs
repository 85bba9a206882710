//! One shard's virtual workspace for the export of Shares, through which they are watched and their status is written.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use arc_swap::ArcSwapOption;
use serde_json::{Value, json};

use super::{GROUP, VERSION, object::ShareObject};
use crate::{
    api::{names::is_workspace, query::escape},
    upstream::{Client, Error},
    workspace::Shards,
};

/// How long a shard's Shares are still served while its watch is down.
pub const LOST_AFTER: Duration = Duration::from_secs(30);

pub struct Endpoint {
    /// As the slice has it.
    pub url: String,
    pub client: Arc<Client>,
    /// The URL's path from `/services/` on.
    prefix: String,
    /// Set while the shard's Shares are not known.
    pub gap: ArcSwapOption<Gap>,
    /// Whether the last try got no response, or a server error.
    pub is_down: AtomicBool,
}

/// Why some Shares may be missing from the index, or out of date.
#[derive(Clone, Debug, PartialEq)]
pub enum Gap {
    /// The first list is under way.
    Starting,
    NeverListed(String),
    Lost(String),
}

impl Endpoint {
    /// The URL only selects among the servers that the proxy knows, and is never dialled directly.
    pub async fn at(url: &str, shards: &Arc<Shards>, upstream: &Arc<Client>) -> Result<Self, String> {
        let shard = shards.find(|shard| shard.path_of(url).is_some()).await;
        let found = match &shard {
            Ok(Some(shard)) => shard.path_of(url).map(|path| (&shard.virtual_workspaces.own, path)),
            _ => shards.upstream_path_of(url).map(|path| (upstream, path)),
        };
        let (client, prefix) = found.ok_or_else(|| match &shard {
            Err(error) => format!("cannot list Shards: {error}"),
            Ok(_) => format!("no Shard has the address of {url:.300?}"),
        })?;
        let cluster = prefix
            .strip_prefix("/services/apiexport/")
            .and_then(|it| it.strip_suffix(GROUP)?.strip_suffix('/'));
        if !cluster.is_some_and(is_workspace) {
            return Err(format!("{url:.300?} is not an endpoint of the APIExport {GROUP}"));
        }
        let (gap, is_down) = (ArcSwapOption::from_pointee(Gap::Starting), AtomicBool::new(false));
        Ok(Self { url: url.to_owned(), client: client.clone(), prefix: prefix.to_owned(), gap, is_down })
    }

    /// The path of the Shares in one logical cluster, or with `*`, in all of the shard's.
    pub fn collection(&self, cluster: &str) -> String {
        format!("{}/clusters/{cluster}/apis/{GROUP}/{VERSION}/shares", self.prefix)
    }

    /// The path of the shard's APIBindings to the export.
    pub fn bindings(&self) -> String {
        format!("{}/clusters/*/apis/apis.kcp.io/v1alpha1/apibindings", self.prefix)
    }

    /// Fails with 409 if the Share has changed since `object` was read.
    pub async fn write_status(
        &self,
        cluster: &str,
        object: &ShareObject,
        status: Value,
    ) -> Result<(), Error> {
        let patch = json!({"metadata": {"resourceVersion": object.resource_version}, "status": status});
        let url = format!("{}/{}/status", self.collection(cluster), escape(&object.name));
        self.client.merge_patch(&url, &patch).await
    }

    pub fn gap(&self) -> Option<Gap> {
        self.gap.load().as_deref().cloned()
    }
}

impl std::fmt::Display for Gap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Starting => f.write_str("vwproxy is still listing Shares"),
            Self::NeverListed(cause) => write!(f, "vwproxy cannot list Shares: {cause}"),
            Self::Lost(cause) => {
                write!(f, "vwproxy has been unable to watch Shares for over {LOST_AFTER:?}: {cause}")
            }
        }
    }
}
