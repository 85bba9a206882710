//! The watches on the consumer's own objects, which are made as the caller.

use std::future::pending;

use bytes::Bytes;

use crate::{
    api::Status,
    replica::view::{ViewRead, own},
    rewrite::WatchSplitter,
    upstream::{Error, Reader},
};

/// In the order of `ViewCursor::own`.
#[derive(Default)]
pub struct OwnEvents([Option<Box<Reader<WatchSplitter>>>; 2]);

impl OwnEvents {
    pub async fn open(read: &ViewRead, revisions: Option<[u64; 2]>) -> Result<Self, Status> {
        let mut events = Self::default();
        let Some((own, revisions)) = read.own.as_ref().zip(revisions) else { return Ok(events) };
        for (index, request) in std::iter::once(&own.selected).chain(&own.all).enumerate() {
            let mut params =
                request.params().with("resourceVersion", revisions[index]).with("allowWatchBookmarks", true);
            // The server sends a last bookmark just before the timeout.
            if let Some(timeout) = read.options.timeout {
                params = params.with("timeoutSeconds", timeout.as_secs());
            }
            events.0[index] = Some(Box::new(request.origin.watch(params).await.map_err(own::failure)?));
        }
        Ok(events)
    }

    /// The next events and the index of their watch, or `None` once either watch has ended. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<(usize, Vec<Bytes>)>, Error> {
        let [selected, all] = self.0.each_mut().map(async |watch| match watch {
            Some(watch) => watch.wait().await,
            None => pending().await,
        });
        tokio::select! {
            biased;
            events = selected => Ok(events?.map(|events| (0, events))),
            events = all => Ok(events?.map(|events| (1, events))),
        }
    }
}
