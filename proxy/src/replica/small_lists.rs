//! Lists at an exact revision, shared by the watches that a namespace change finds at the same place.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::HeaderMap;

use super::read::Read;
use crate::{
    api::{accept::Format, body},
    cache::Cache,
    rewrite::{ListSplitter, Malformed},
    upstream::{Chunks, Error, Reader},
};

const MAX_LISTS: u64 = 32;
const MAX_BYTES: usize = 1 << 20;
const LIFETIME: Duration = Duration::from_secs(5);

type Lists = Cache<(String, Format), Result<Option<Bytes>, Error>>;

/// By URL. `None` stands for a list that is too large to keep.
pub struct SmallLists(Arc<Lists>);

impl SmallLists {
    pub fn new() -> Self {
        Self(Arc::new(Cache::new(MAX_LISTS)))
    }

    pub async fn at(
        &self,
        read: &Read,
        namespace: Option<&str>,
        revision: u64,
    ) -> Result<Reader<ListSplitter>, Error> {
        let target = read.list_target(namespace, Some(revision));
        let load = || async {
            match async { read.fetch_list(&target).await?.collect_up_to(MAX_BYTES).await }.await {
                Err(Error::Malformed(Malformed::TooLarge)) => (Ok(None), LIFETIME),
                Err(error) => (Err(error), Duration::ZERO),
                Ok(list) => {
                    let lists = self.0.clone();
                    tokio::spawn(async move {
                        tokio::time::sleep(2 * LIFETIME).await;
                        lists.sweep();
                    });
                    (Ok(Some(list)), LIFETIME)
                }
            }
        };
        let shared = match read.origin.shared_url(&target) {
            Some(url) => self.0.get_or_load((url, read.options.format), load).await?,
            None => None,
        };
        Ok(Reader::new(match shared {
            Some(list) => Chunks::new(&HeaderMap::new(), body::full(list)),
            None => read.fetch_list(&target).await?,
        }))
    }
}
