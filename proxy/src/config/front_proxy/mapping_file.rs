//! kcp-front-proxy's mapping file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Settings, absolute};
use crate::config::yaml;

const FLAG: &str = "--mapping-file";
/// The path of the entry that turns on routing to shards.
const CLUSTERS: &str = "/clusters/";

/// kcp-front-proxy ignores other keys. With a misspelt `user_header`, a caller could then set that header itself.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    path: String,
    #[serde(default)]
    backend: String,
    backend_server_ca: String,
    proxy_client_cert: String,
    proxy_client_key: String,
    user_header: Option<String>,
    group_header: Option<String>,
    extra_header_prefix: Option<String>,
}

/// The entry that takes workspaces becomes `upstream`. All entries but the one for `/clusters/` become `mappings`.
pub(super) fn add_settings(
    file: &[u8],
    (shards_flag, shards_kubeconfig): (&'static str, &Path),
    settings: &mut Settings,
) -> Result<()> {
    let entries: Vec<Entry> = yaml::deserialize(file)?;
    let (routing, others): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.path == CLUSTERS);
    ensure!(routing.len() < 2, "there are two entries for {CLUSTERS}");
    let kcp = routing.first().or(others.iter().find(|entry| entry.path == "/"));
    let kcp =
        kcp.with_context(|| format!("no entry takes workspaces; add one with the path {CLUSTERS} or /"))?;
    ensure!(
        kcp.header_names() == [None; 3],
        "the entry for {} renames X-Remote-* headers, which vwproxy does only for backends other than kcp",
        kcp.path
    );

    let (mut mapping, is_routed) = (kcp.to_mapping()?, !routing.is_empty());
    let pair = json!({"certFile": mapping["certFile"].take(), "keyFile": mapping["keyFile"].take()});
    let callers = json!({"server": (!is_routed).then_some(&kcp.backend), "caFile": mapping["caFile"].take()});
    settings.set(FLAG, "upstream.requestHeader", pair);
    settings.set(FLAG, "upstream.callers", callers);
    settings.set(FLAG, "upstream.onlyWorkspaces", true);
    settings.set(FLAG, "mappings", others.iter().map(|entry| entry.to_mapping()).collect::<Result<Value>>()?);
    if is_routed {
        settings.set(shards_flag, "upstream.shards", json!({"kubeconfig": shards_kubeconfig, "route": true}));
        settings.suggest("mounts", json!({}));
    }
    Ok(())
}

impl Entry {
    fn to_mapping(&self) -> Result<Value> {
        let file =
            |key, path| absolute(path).with_context(|| format!("{key} of the entry for {}", self.path));
        let [user, group, extra] = self.header_names();
        Ok(json!({
            "path": self.path,
            "backend": self.backend,
            "caFile": file("backend_server_ca", &self.backend_server_ca)?,
            "certFile": file("proxy_client_cert", &self.proxy_client_cert)?,
            "keyFile": file("proxy_client_key", &self.proxy_client_key)?,
            "userHeader": user,
            "groupHeader": group,
            "extraHeaderPrefix": extra,
        }))
    }

    /// The names of the headers for the user, the groups and the extras. `None` where it is the usual one.
    fn header_names(&self) -> [Option<&str>; 3] {
        [
            (&self.user_header, "X-Remote-User"),
            (&self.group_header, "X-Remote-Group"),
            (&self.extra_header_prefix, "X-Remote-Extra-"),
        ]
        .map(|(name, usual)| {
            name.as_deref().filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case(usual))
        })
    }
}
