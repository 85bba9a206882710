//! Rewrites the URLs of kcp's virtual workspaces, so that providers' controllers connect through the proxy.
//!
//! A controller finds a shard's endpoint as the one that starts with that Shard's `virtualWorkspaceURL`. So
//! that field is rewritten too, and with it every published URL that starts with it.

use std::sync::Arc;

use http::{StatusCode, uri::Authority};

use super::shard_url::{self, unlisted};
use crate::{
    api::{
        Response, Status,
        accept::Format,
        body::{self, BoxError, Writer},
        request::{Resource, Verb, is_published_service},
    },
    exchange::{Exchange, Reply, Rewritable, Services},
    log::warn_once,
    rewrite::{Endpoints, ListPart, ListSplitter, ListWriter, WatchSplitter},
    upstream::{Error, Reader},
    workspace::{Backend, Shards},
};

/// Whether the objects of this resource hold URLs of virtual workspaces.
pub fn has_endpoints(resource: &Resource) -> bool {
    matches!(
        (&*resource.group, &*resource.resource),
        ("apis.kcp.io", "apiexports" | "apiexportendpointslices")
            | ("cache.kcp.io", "cachedresourceendpointslices" | "clustercachedresourceendpointslices")
            | ("core.kcp.io", "shards")
            | ("tenancy.kcp.io", "workspacetypes")
    )
}

/// Serves a request for a resource that `has_endpoints`.
pub async fn serve(services: &Services, mut exchange: Box<Exchange>) -> Result<Response, Status> {
    let Some(shards) = services.workspaces.shards.clone() else { return exchange.forward().await };
    let host = exchange.host.clone().ok_or_else(|| Status::bad_request("the request needs a Host header"))?;
    let resource = exchange.resource()?;
    let (verb, is_export) = (resource.verb, resource.group == "apis.kcp.io");
    let is_shard = resource.is("core.kcp.io", "shards");
    if is_shard && matches!(verb, Verb::Create | Verb::Update | Verb::Patch) {
        exchange = shard_url::restore(services, &shards, &host, exchange).await?;
    }
    // Only an APIExport's endpoints lead to something that the proxy changes, so only they are worth a 406.
    if !is_export && Format::negotiate(&exchange.head.headers, verb).is_err() {
        return exchange.forward().await;
    }
    let rewriter = Rewriter { shards, host, is_shard };
    let Rewritable { head, chunks, .. } = match exchange.forward_for_rewriting(verb).await? {
        Reply::Success(rewritable) => rewritable,
        Reply::Other(response) => return Ok(response),
    };
    let body = match verb {
        Verb::List | Verb::DeleteCollection => {
            body::streamed(|writer| rewriter.list(Reader::new(chunks), writer))
        }
        Verb::Watch => body::streamed(|writer| rewriter.watch(Reader::new(chunks), writer)),
        _ => {
            let mut out = Vec::new();
            rewriter.write(&chunks.collect().await?, &mut out).await.map_err(|status| match verb {
                Verb::Get => status,
                // Send 502, since the write has succeeded and a 503 would make the client repeat it.
                _ => Status::new(StatusCode::BAD_GATEWAY, status.message),
            })?;
            body::full(out)
        }
    };
    Ok(Response::from_parts(head, body))
}

/// The server behind `/shards/<name>`.
pub async fn shard(shards: Option<&Arc<Shards>>, name: &str) -> Result<Arc<Backend>, Status> {
    let found = match shards {
        Some(shards) => shards.find(|shard| shard.name == name).await.map_err(|error| unlisted(&error))?,
        None => None,
    };
    let missing = || Status::new(StatusCode::NOT_FOUND, format!("kcp has no shard {name:.253?}"));
    Ok(found.ok_or_else(missing)?.virtual_workspaces.clone())
}

struct Rewriter {
    shards: Arc<Shards>,
    /// The host at which this client reaches the proxy.
    host: Authority,
    /// Whether the objects are Shards, whose URL is the start of the other objects' URLs.
    is_shard: bool,
}

impl Rewriter {
    async fn list(self, mut reader: Reader<ListSplitter>, writer: Writer) -> Result<(), BoxError> {
        let mut list = ListWriter::default();
        while let Some(parts) = reader.next().await? {
            for part in &parts {
                match part {
                    ListPart::Item { raw, .. } => self.write(raw, list.entry()).await?,
                    other => list.copy(other),
                }
            }
            writer.send(list.take()).await;
        }
        writer.send(list.finish()).await;
        Ok(())
    }

    async fn watch(self, mut reader: Reader<WatchSplitter>, writer: Writer) -> Result<(), BoxError> {
        while let Some(events) = reader.wait().await? {
            let mut out = Vec::new();
            for event in &events {
                self.write(event, &mut out).await?;
                out.push(b'\n');
            }
            writer.send(out).await;
        }
        Ok(())
    }

    async fn write(&self, raw: &[u8], out: &mut Vec<u8>) -> Result<(), Status> {
        let endpoints = Endpoints::find(raw).map_err(Error::from)?;
        let mut replacements = Vec::new();
        for url in endpoints.urls().map(str::to_owned).collect::<Vec<_>>() {
            replacements.push(match self.is_shard {
                true => shard_url::behind_proxy(&self.shards, &self.host, &url).await?,
                false => self.behind_proxy(&url).await?,
            });
        }
        endpoints.write(&replacements, out);
        Ok(())
    }

    /// Rewrites an endpoint URL to the proxy's. It names the shard, since a front proxy sends all `/services/` to one.
    async fn behind_proxy(&self, url: &str) -> Result<Option<String>, Status> {
        let why = match self.shards.find(|shard| shard.path_of(url).is_some()).await {
            Ok(Some(shard)) => {
                let path = shard.path_of(url).filter(|path| is_published_service(path));
                return Ok(path.map(|path| format!("https://{}/shards/{}{path}", self.host, shard.name)));
            }
            Ok(None) => "no Shard has its address".to_owned(),
            Err(error) if matches!(error.code(), Some(403 | 404)) => unlisted(&error).message,
            // Fail during an outage, since a client would cache the wrong URL until the object next changes.
            Err(error) => return Err(unlisted(&error)),
        };
        let on_upstream = self.shards.upstream_path_of(url);
        if on_upstream.is_none() {
            warn_once(&format!("the endpoint {url:.300?} leads around vwproxy: {why}"));
        }
        Ok(on_upstream.map(|path| format!("https://{}{path}", self.host)))
    }
}
