//! Caches small Exact lists briefly. A namespace change makes all watches of a workspace ask for the same one.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::{ListParams, Origin};
use crate::{
    api::accept::Format,
    cache::Cache,
    rewrite::Malformed,
    upstream::{Chunks, Error},
};

const MAX_LISTS: u64 = 32;
const MAX_BYTES: usize = 1 << 20;
const TTL: Duration = Duration::from_secs(5);

type Lists = Cache<(String, Format), Result<Option<Bytes>, Error>>;

/// By URL. `None` stands for a list that is too large to keep.
pub struct SmallLists(Arc<Lists>);

impl SmallLists {
    pub fn new() -> Self {
        Self(Arc::new(Cache::new(MAX_LISTS)))
    }

    /// Calls `list` unless the same list is cached. A list that is too large to keep is requested twice.
    pub async fn get_or_list<F: Future<Output = Result<Chunks, Error>>>(
        &self,
        origin: &Origin,
        params: &ListParams<'_>,
        list: impl Fn() -> F,
    ) -> Result<Chunks, Error> {
        let load = || async {
            match async { list().await?.collect_up_to(MAX_BYTES).await }.await {
                Err(Error::Malformed(Malformed::TooLarge)) => (Ok(None), TTL),
                Err(error) => (Err(error), Duration::ZERO),
                Ok(bytes) => {
                    let lists = self.0.clone();
                    tokio::spawn(async move {
                        tokio::time::sleep(2 * TTL).await;
                        lists.sweep();
                    });
                    (Ok(Some(bytes)), TTL)
                }
            }
        };
        if let Some(url) = origin.shared_url(&params.target())
            && let Some(bytes) = self.0.get_or_load((url, params.format), load).await?
        {
            return Ok(bytes.into());
        }
        list().await
    }
}
