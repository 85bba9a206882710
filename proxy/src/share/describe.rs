//! The Shares in `/status` and in the metrics. Neither asks upstream.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use serde_json::{Value, json};

use super::{Shares, provider::Share};
use crate::metrics::{METRICS, SHARE_STATES};

impl Shares {
    pub fn describe(&self) -> Value {
        let mut endpoints = self.index.coverage.borrow().endpoints.clone();
        endpoints.sort_by(|a, b| a.url.cmp(&b.url));
        let endpoints = endpoints.iter().map(|endpoint| {
            let message = endpoint.gap().map(|gap| gap.to_string());
            json!({"url": endpoint.url, "listed": message.is_none(), "message": message})
        });
        json!({
            "workspace": self.context.settings.workspace,
            "message": self.index.gap().map(|gap| gap.to_string()),
            "endpoints": endpoints.collect::<Value>(),
            "items": self.all().iter().map(|share| self.describe_share(share)).collect::<Value>(),
        })
    }

    /// Sets the gauges for a scrape. No label has a name that a provider chose.
    pub fn sample(shares: Option<&Self>) {
        let all = shares.map(Self::all).unwrap_or_default();
        for state in SHARE_STATES {
            METRICS.shares.of(state).set(all.iter().filter(|share| state_of(share) == state).count() as i64);
        }
        let (mut copies, mut bytes) = (0, 0);
        for (shares, provider) in
            shares.iter().flat_map(|it| it.index.providers().into_iter().map(move |provider| (it, provider)))
        {
            let usage = shares.context.replicas.copies.usage_of_provider(&provider.cluster);
            (copies, bytes) = (copies + usage.copies, bytes + usage.bytes);
        }
        METRICS.share_copies.set(copies as i64);
        METRICS.share_bytes.set(bytes as i64);
        METRICS.shares_unknown.set(shares.is_some_and(|it| it.index.gap().is_some()).into());
    }

    /// By provider, and from the oldest to the newest.
    pub(super) fn all(&self) -> Vec<Arc<Share>> {
        let mut providers = self.index.providers();
        providers.sort_by(|a, b| a.cluster.cmp(&b.cluster));
        providers.iter().flat_map(|provider| provider.shares.load().to_vec()).collect()
    }

    /// The provider's path, if a check has verified it, or else its logical cluster name.
    pub(super) fn path_of(&self, share: &Share) -> String {
        self.context.services.workspaces.known_path(&share.id.cluster).into_owned()
    }

    fn describe_share(&self, share: &Share) -> Value {
        let (verdict, error) = {
            let checked = share.checked.borrow();
            (checked.verdict.clone(), checked.error.clone())
        };
        let observed = share.replica.as_ref().ok().map(|replica| &replica.observed);
        json!({
            "name": share.id.name,
            "workspace": self.path_of(share),
            "cluster": share.id.cluster,
            "resource": share.qualified_resource(),
            "export": share.export,
            "state": state_of(share),
            "conditions": verdict.as_ref().map(|it| it.conditions(share.object.load().generation)).unwrap_or_default(),
            "message": error.or_else(|| verdict?.refusal().map(|it| format!("{}: {}", it.reason, it.message))),
            "hits": observed.map_or(0, |it| it.hits.load(Relaxed)),
            "misses": observed.map_or(0, |it| it.misses.load(Relaxed)),
        })
    }
}

fn state_of(share: &Share) -> &'static str {
    let [ready, not_ready, not_accepted, unchecked] = SHARE_STATES;
    match &share.checked.borrow().verdict {
        None => unchecked,
        Some(verdict) if verdict.not_accepted.is_some() => not_accepted,
        Some(verdict) if verdict.refusal().is_some() => not_ready,
        Some(_) => ready,
    }
}
