//! What all tasks for Shares have in common.

use std::sync::{Arc, atomic::AtomicUsize};

use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use crate::{config::Config, exchange::Services, replica::Replicas};

const CONCURRENT_CHECKS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Checks every Share, and writes its status.
    Server,
    /// Checks only the Shares that it is asked about, and writes nothing.
    Command,
}

/// The config's keys for Shares.
#[derive(PartialEq)]
pub struct Settings {
    pub workspace: String,
    pub allows_secrets: bool,
    pub shares_per_provider: usize,
    pub megabytes_per_provider: usize,
}

pub struct Context {
    pub settings: Settings,
    pub role: Role,
    pub services: Arc<Services>,
    pub replicas: Arc<Replicas>,
    /// The number of Shares in the index.
    pub count: AtomicUsize,
    pub checks: Checks,
    /// The proxy's user name.
    pub own_user: OnceCell<String>,
}

/// Bounds the checks that run at once. Those that a request or a provider waits for never queue behind the others.
pub struct Checks([Semaphore; 2]);

impl Checks {
    pub fn new(of_each_kind: usize) -> Self {
        Self([(); 2].map(|()| Semaphore::new(of_each_kind)))
    }

    pub async fn acquire(&self, is_urgent: bool) -> Option<SemaphorePermit<'_>> {
        self.0[usize::from(is_urgent)].acquire().await.ok()
    }
}

impl Settings {
    pub fn of(Config { shares, limits, .. }: &Config) -> Option<Self> {
        shares.as_ref().map(|shares| Self {
            workspace: shares.workspace.clone(),
            allows_secrets: shares.secrets,
            shares_per_provider: limits.shares_per_provider,
            megabytes_per_provider: limits.share_megabytes,
        })
    }

    pub fn bytes_per_provider(&self) -> usize {
        self.megabytes_per_provider << 20
    }
}

impl Context {
    pub fn new(
        config: &Config,
        services: Arc<Services>,
        replicas: Arc<Replicas>,
        role: Role,
    ) -> Option<Self> {
        Some(Self {
            settings: Settings::of(config)?,
            role,
            services,
            replicas,
            count: AtomicUsize::new(0),
            checks: Checks::new(CONCURRENT_CHECKS),
            own_user: OnceCell::new(),
        })
    }
}
