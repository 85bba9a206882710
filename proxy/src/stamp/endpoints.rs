//! Rewrites the URLs that kcp publishes for an APIExport, so that providers' controllers connect through the proxy.

use std::sync::Arc;

use http::{StatusCode, uri::Authority};

use crate::{
    api::{
        Response, Status,
        body::{self, BoxError, Writer},
        request::{Verb, is_export_service},
    },
    exchange::{Exchange, Reply, Rewritable},
    log::warn_once,
    rewrite::{Endpoints, ListPart, ListSplitter, ListWriter, WatchSplitter},
    upstream::{Error, Reader},
    workspace::{Backend, Shards, Workspaces},
};

/// Serves a request for APIExports or APIExportEndpointSlices.
pub async fn serve(workspaces: &Workspaces, exchange: Box<Exchange>) -> Result<Response, Status> {
    let Some(shards) = workspaces.shards.clone() else { return exchange.forward().await };
    let host = exchange.host.clone().ok_or_else(|| Status::bad_request("the request needs a Host header"))?;
    let (rewriter, verb) = (Rewriter { shards, host }, exchange.resource()?.verb);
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

fn unlisted(error: &Error) -> Status {
    Status::unavailable(format!("vwproxy cannot list shards.core.kcp.io in root: {error}"))
}

struct Rewriter {
    shards: Arc<Shards>,
    /// The host at which this client reaches the proxy.
    host: Authority,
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
            replacements.push(self.behind_proxy(&url).await?);
        }
        endpoints.write(&replacements, out);
        Ok(())
    }

    /// Rewrites an endpoint URL to the proxy's. It names the shard, since a front proxy sends all `/services/` to one.
    async fn behind_proxy(&self, url: &str) -> Result<Option<String>, Status> {
        let why = match self.shards.find(|shard| shard.path_of(url).is_some()).await {
            Ok(Some(shard)) => {
                let path = shard.path_of(url).filter(|path| is_export_service(path));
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
