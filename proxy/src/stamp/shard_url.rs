//! Shows a Shard's `spec.virtualWorkspaceURL` as a URL of the proxy, and keeps that URL from being stored.

use std::sync::Arc;

use http::uri::Authority;
use serde_json::Value;

use crate::{
    api::{
        Status,
        payload::{may_repeat_a_key, read_object},
    },
    exchange::{Exchange, Services},
    rewrite::written_shard_urls,
    upstream::Error,
    workspace::{Shard, Shards},
};

/// Returns the proxy's URL for a Shard's stored one, or `None` if the proxy cannot route to that shard.
pub async fn behind_proxy(
    shards: &Arc<Shards>,
    host: &Authority,
    url: &str,
) -> Result<Option<String>, Status> {
    match shown(&allowed(shards.all().await)?, host, url) {
        // A watch can bring a new Shard sooner than the list of them expires.
        None => Ok(shown(&allowed(shards.current().await)?, host, url)),
        found => Ok(found),
    }
}

fn shown(shards: &[Arc<Shard>], host: &Authority, url: &str) -> Option<String> {
    // Where shards share a URL, their endpoints name the first of them too.
    let name = &shards.iter().find(|shard| has_url(shard, url))?.name;
    // Without the slash, the endpoints of shard-10 would start with the URL of shard-1.
    let is_prefix = shards.iter().any(|other| other.name != *name && other.name.starts_with(name));
    Some(format!("https://{host}/shards/{name}{}", if is_prefix { "/" } else { "" }))
}

/// Puts the stored URL back into a write of a Shard that was read through the proxy. kcp would otherwise
/// publish the proxy's URL in every endpoint, and the proxy would dial itself.
pub async fn restore(
    services: &Services,
    shards: &Shards,
    host: &Authority,
    mut exchange: Box<Exchange>,
) -> Result<Box<Exchange>, Status> {
    let bytes = exchange.buffer_body(services).await?;
    let mut body =
        match serde_json::from_slice(&bytes).or_else(|_| read_object(&exchange.media_type(), &bytes)) {
            Ok(body) => body,
            Err(status) if String::from_utf8_lossy(&bytes).contains("/shards/") => return Err(status),
            // It has no URL of the proxy's, so the server may judge it.
            Err(_) => return Ok(exchange),
        };
    let values = written_shard_urls(&mut body);
    if !values.iter().any(|value| value.as_str().and_then(split).is_some()) {
        return Ok(exchange);
    }
    // An older list could hold a URL that has changed since, and the write would undo that change.
    let (shards, mut is_changed) = (allowed(shards.current().await)?, false);
    for value in values {
        let Some((url, (written_host, name))) = value.as_str().and_then(|url| Some((url, split(url)?)))
        else {
            continue;
        };
        if shards.is_empty() || shards.iter().any(|shard| has_url(shard, url)) {
            continue;
        }
        match (shards.iter().find(|shard| shard.name == name), host == written_host) {
            (Some(shard), true) => (*value, is_changed) = (Value::from(&*shard.virtual_workspace_url), true),
            (None, false) => {}
            // Another host may be another address of the proxy, or really the shard's new one.
            _ => {
                return Err(Status::invalid(format!(
                    "spec.virtualWorkspaceURL {url:.300?} looks like a URL of vwproxy, which must not be \
                    stored; read the Shard again at this address, or write it to kcp directly"
                )));
            }
        }
    }
    if !is_changed {
        return Ok(exchange);
    }
    // The new body would hide the repetition from the server's field validation.
    if may_repeat_a_key(&exchange.media_type(), &bytes) {
        return Err(Status::bad_request("the Shard repeats a key, so vwproxy cannot restore its URL"));
    }
    Ok(exchange.with_body(body.to_string()))
}

/// Splits `https://<host>/shards/<name>` into the host and the name.
fn split(url: &str) -> Option<(&str, &str)> {
    let (host, path) = url.strip_prefix("https://")?.split_once('/')?;
    Some((host, path.strip_prefix("shards/")?.trim_end_matches('/')))
}

fn has_url(shard: &Shard, url: &str) -> bool {
    shard.virtual_workspace_url.trim_end_matches('/') == url.trim_end_matches('/')
}

/// A proxy that may not list Shards knows none, and so changes none.
fn allowed(listed: Result<Arc<[Arc<Shard>]>, Error>) -> Result<Arc<[Arc<Shard>]>, Status> {
    match listed {
        Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(Arc::default()),
        listed => listed.map_err(|error| unlisted(&error)),
    }
}

pub fn unlisted(error: &Error) -> Status {
    Status::unavailable(format!("vwproxy cannot list shards.core.kcp.io in root: {error}"))
}
