//! The replicas for a consumer that names namespaces, or that gets several Shares of a type. No I/O.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use super::{claim::Consent, object::ShareObject, status::Verdict};
use crate::{
    api::Status,
    cache::Cache,
    digest::{self, Digest},
    replica::{Candidates, Replica},
};

const MAX_CACHED: u64 = 1_024;
const TTL: Duration = Duration::from_secs(600);
/// Replicas from larger specs and annotations stay in the cache only while a read uses them.
const MAX_KEPT_BYTES: usize = 4 << 10;

/// A Share that a consumer gets.
pub struct Shown {
    pub replica: Arc<Replica>,
    pub object: Arc<ShareObject>,
    pub verdict: Arc<Verdict>,
    pub consent: Consent,
}

pub struct Narrowed(Cache<Digest, Arc<Entry>>);

struct Entry {
    replicas: Vec<Weak<Replica>>,
    _kept: Option<Candidates>,
}

impl Default for Narrowed {
    fn default() -> Self {
        Self(Cache::new(MAX_CACHED))
    }
}

impl Narrowed {
    pub fn replicas(&self, shown: Vec<Shown>) -> Result<Candidates, Status> {
        let is_as_it_is = matches!(shown[..], [Shown { consent: Consent::Everywhere, .. }]);
        let Some(reader) = reader_of(&shown).filter(|_| !is_as_it_is) else {
            return Ok(shown.into_iter().map(|it| it.replica).collect());
        };
        let inputs: Vec<_> =
            shown.iter().map(|it| (&it.replica.spec.share, it.object.generation, it.namespaces())).collect();
        let described = format!("{:?}", (&inputs, reader));
        let key = digest::of([&described]);
        if let Some(known) =
            self.0.get(&key).and_then(|entry| entry.replicas.iter().map(Weak::upgrade).collect())
        {
            return Ok(known);
        }
        let replicas = compile(&shown, reader).map_err(Status::unavailable)?;
        let bytes = described.len()
            + shown.iter().flat_map(|it| &it.object.spec).map(|spec| spec.len()).sum::<usize>();
        let entry = Entry {
            replicas: replicas.iter().map(Arc::downgrade).collect(),
            _kept: (bytes <= MAX_KEPT_BYTES).then(|| replicas.clone()),
        };
        self.0.insert(key, Arc::new(entry), TTL);
        Ok(replicas)
    }
}

fn compile(shown: &[Shown], reader: usize) -> Result<Candidates, String> {
    let mut all: Vec<&Replica> = shown.iter().map(|it| &*it.replica).collect();
    all.swap(0, reader);
    let combined = (all.len() > 1).then(|| Replica::combine_shares(&all).map(Arc::new)).transpose()?;
    shown.iter().map(|it| it.replica.for_consumer(it.namespaces(), combined.clone()).map(Arc::new)).collect()
}

impl Shown {
    /// The namespaces that both the Share and the consumer allow.
    fn namespaces(&self) -> Option<Vec<String>> {
        let spec = &self.replica.spec;
        match &self.consent {
            Consent::In(asked) => {
                Some(asked.iter().filter(|name| spec.shows_in(Some(name))).cloned().collect())
            }
            _ => spec.namespaces.clone(),
        }
    }
}

/// Shares that add up are read with one request. Returns the position of one whose user may read all that they need.
/// Each of the others is shown only where its own user may read too.
pub fn reader_of(shown: &[Shown]) -> Option<usize> {
    let first = &shown.first()?.replica.reads.namespaces;
    match shown.iter().all(|it| it.replica.reads.namespaces == *first) {
        true => Some(0),
        false => shown.iter().position(|it| it.verdict.reads_everywhere),
    }
}
