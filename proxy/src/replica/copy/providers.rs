//! The copies of Shares, by provider. Each provider has a part of the memory, so that none can take it all.

use std::sync::{Arc, Weak};

use dashmap::DashMap;

use super::{Memory, Phase, state::Shared};

/// By the name of the provider's logical cluster.
#[derive(Default)]
pub struct Providers(DashMap<String, Provider>);

struct Provider {
    memory: Arc<Memory>,
    copies: Vec<Weak<Shared>>,
}

#[derive(Default)]
pub struct ProviderUsage {
    pub copies: usize,
    pub bytes: usize,
    /// Whether a copy did not fit.
    pub is_full: bool,
}

impl Providers {
    /// Returns the memory that the copy may use.
    pub fn add(&self, cluster: &str, copy: &Arc<Shared>, all: &Arc<Memory>) -> Arc<Memory> {
        let new = || Provider { memory: all.for_provider(), copies: Vec::new() };
        let mut provider = self.0.entry(cluster.to_owned()).or_insert_with(new);
        provider.copies.retain(|copy| copy.strong_count() > 0);
        provider.copies.push(Arc::downgrade(copy));
        provider.memory.clone()
    }

    pub fn copies(&self, cluster: &str) -> Vec<Arc<Shared>> {
        self.0.get(cluster).map(|it| it.copies.iter().filter_map(Weak::upgrade).collect()).unwrap_or_default()
    }

    pub fn usage(&self, cluster: &str) -> ProviderUsage {
        let summaries = self.copies(cluster).into_iter().map(|copy| copy.summary());
        summaries.fold(ProviderUsage::default(), |sum, summary| ProviderUsage {
            copies: sum.copies + 1,
            bytes: sum.bytes + summary.bytes,
            is_full: sum.is_full || summary.phase == Phase::TooLarge,
        })
    }

    pub fn forget_unused(&self) {
        self.0.retain(|_, provider| provider.copies.iter().any(|copy| copy.strong_count() > 0));
    }
}
