//! `shares`: replicas that providers publish themselves, as Share objects.

use schemars::JsonSchema;
use serde::Deserialize;

use super::field::Field;

/// Serves the Share objects of providers as replicas.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SharesSpec {
    /// The path of the workspace in which config/shares/ is applied.
    pub workspace: String,
    /// Let providers share Secrets. Such a Share also needs keep.
    #[serde(default)]
    pub secrets: bool,
}

/// The Share object from which a replica was made.
#[derive(Clone, Debug, PartialEq)]
pub struct ShareId {
    /// The name of the provider's logical cluster.
    pub cluster: String,
    pub name: String,
    pub uid: String,
}

impl ShareId {
    /// The user as whom the Share's objects are read.
    pub fn user(&self) -> String {
        format!("system:vwproxy:share:{}", self.name)
    }
}

/// The replica's name. The colons keep it apart from the names in the config.
impl std::fmt::Display for ShareId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "share:{}:{}", self.cluster, self.name)
    }
}

pub fn validate(shares: Option<&SharesSpec>, at: &Field) {
    shares.inspect(|shares| at.get("workspace").kcp_workspace(&shares.workspace));
}
