//! Limits on rate, requests in flight and open watches.
//!
//! Anyone can make up a token or a workspace name. So a caller gets counters (an `Account`) in a workspace,
//! and counts against that workspace, only after one of its requests has succeeded there. Until then it is
//! "unproven": each request takes from a fixed set of token buckets, and is refunded if it succeeds.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use http::{StatusCode, header};
use tokio::time::{Instant, sleep};

use crate::{
    api::{REMOTE_USER, Status, token_in},
    auth::Credential,
    config::{Limits, Quota},
    exchange::Exchange,
    metrics::METRICS,
    rate::Bucket,
    sync::lock,
    workspace::{Via, Workspaces},
};

const CLUSTER_NAME_EXTRA: &str = "x-remote-extra-authentication.kcp.io%2fcluster-name";
const MAX_ACCOUNTS: usize = 500_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);
const UNPROVEN_BUCKETS: usize = 4_096;
/// The unproven rates for one address and for all, as multiples of `unprovenPerSecond`. One bad credential
/// then cannot use up its address's rate, and one address cannot use up the total.
const PER_ADDRESS: u32 = 2;
const FOR_ALL: u32 = 10;
/// Retry delays for an unproven request whose buckets are empty. Earlier requests may succeed and refill them.
const RETRY_DELAYS_MS: [u64; 7] = [20, 50, 100, 200, 400, 800, 1600];

const PER_CALLER: [&str; 3] = ["perCaller.requestsPerSecond", "perCaller.inFlight", "perCaller.watches"];
const PER_WORKSPACE: [&str; 3] =
    ["perWorkspace.requestsPerSecond", "perWorkspace.inFlight", "perWorkspace.watches"];

pub struct Limiter {
    /// Accounts are stored under a keyed hash, so that no credential is kept.
    keys: RandomState,
    accounts: DashMap<u64, Arc<Account>, foldhash::fast::RandomState>,
    swept: Mutex<Instant>,
    unproven: Box<[Bucket]>,
    all_unproven: Bucket,
}

#[derive(Default)]
struct Account {
    rate: Bucket,
    /// The number of requests in flight, and the number of watches.
    open: [AtomicU32; 2],
    /// Whether the account has been unused since the last sweep.
    is_idle: AtomicBool,
    /// In a caller's account, a reference to its credential's account, which keeps that from being swept.
    credential: OnceLock<Arc<Self>>,
}

/// The hashes that select the accounts and buckets of a request.
#[derive(Clone, Copy)]
pub struct LimitKey {
    credential: u64,
    address: u64,
    /// The hash of the credential and the workspace together.
    pub caller: u64,
    /// `None` for a request that counts against no workspace, such as a wildcard or virtual workspace request.
    workspace: Option<u64>,
    is_long_running: bool,
}

/// Permission to send one request. Call `settle` with the response's status code.
pub struct Permit<'a> {
    limiter: &'a Limiter,
    pub limits: &'a Limits,
    pub key: LimitKey,
    proof: Proof,
}

enum Proof {
    Proven(InFlightGuard),
    /// The credential has succeeded in another workspace.
    ProvenElsewhere(Arc<Account>),
    Unproven,
}

/// Counts as an open request or watch in the caller's and the workspace's accounts, until dropped.
#[derive(Default)]
pub struct InFlightGuard {
    accounts: [Option<Arc<Account>>; 2],
    is_long_running: bool,
}

impl Limiter {
    pub fn new() -> Self {
        Self {
            keys: RandomState::new(),
            accounts: DashMap::default(),
            swept: Mutex::new(Instant::now()),
            unproven: (0..UNPROVEN_BUCKETS).map(|_| Bucket::default()).collect(),
            all_unproven: Bucket::default(),
        }
    }

    pub fn key(
        &self,
        Exchange { info, to, identity, head, .. }: &Exchange,
        workspaces: &Workspaces,
        address: IpAddr,
    ) -> LimitKey {
        let credential = match &identity.credential {
            Credential::Token(header) => token_in(header).map(|token| ("token", token, None)),
            // Service accounts of different workspaces have the same names.
            Credential::User(user, _) => {
                user.get(REMOTE_USER).map(|name| ("user", name.as_bytes(), user.get(CLUSTER_NAME_EXTRA)))
            }
            Credential::None | Credential::Sidecar => None,
        };
        let credential = self.keys.hash_one(credential.ok_or(address));
        // Group IPv6 addresses by /64, since one host can use a whole /64.
        let network = match address {
            IpAddr::V4(address) => u128::from(address.to_bits()) << 64,
            IpAddr::V6(address) => address.to_bits() >> 64,
        };
        // A provider's requests through a virtual workspace do not count against its consumers.
        let workspace = to.workspace().filter(|_| to.via != Via::Service).map(|it| workspaces.known_path(it));
        LimitKey {
            credential,
            address: self.keys.hash_one(("address", network)),
            caller: self.keys.hash_one((credential, workspace.as_deref().ok_or(to.scope.as_str()))),
            workspace: workspace.map(|workspace| self.keys.hash_one(("workspace", workspace))),
            is_long_running: info.is_long_running() || head.headers.contains_key(header::UPGRADE),
        }
    }

    pub async fn acquire<'a>(&'a self, key: LimitKey, limits: &'a Limits) -> Result<Permit<'a>, Status> {
        let mut delays = RETRY_DELAYS_MS.iter();
        loop {
            if let Some(proof) = self.proof(key, limits)? {
                return Ok(Permit { limiter: self, limits, key, proof });
            }
            let Some(delay) = delays.next() else {
                METRICS.throttled.of("unprovenPerSecond").inc();
                return Err(Status::too_many(
                    "too many requests with this credential, or from this address, have been refused; \
                     check the credential and the workspace, or raise vwproxy's limits.unprovenPerSecond",
                ));
            };
            sleep(Duration::from_millis(fastrand::u64(delay / 2..delay * 3 / 2))).await;
        }
    }

    /// Charges the request to its accounts, or to the unproven buckets. `None` if it has to wait.
    fn proof(&self, key: LimitKey, limits: &Limits) -> Result<Option<Proof>, Status> {
        if let Some(caller) = self.find(key.caller) {
            return self.take_quota(key, caller, limits).map(|guard| Some(Proof::Proven(guard)));
        }
        // Without this, a tenant could avoid its workspace's rate by using a new token for each request.
        let rate = limits.per_workspace().requests_per_second;
        if key
            .workspace
            .and_then(|key| self.find(key))
            .is_some_and(|workspace| !workspace.rate.has_token(rate))
        {
            return Err(exceeded(PER_WORKSPACE[0], rate));
        }
        let rate = limits.unproven_per_second;
        if let Some(credential) = self.find(key.credential) {
            return Ok(credential.rate.take(rate).then_some(Proof::ProvenElsewhere(credential)));
        }
        let buckets = self.unproven_buckets(key, rate);
        let taken = buckets.iter().take_while(|(bucket, rate)| bucket.take(*rate)).count();
        if taken < buckets.len() {
            buckets[..taken].iter().for_each(|(bucket, rate)| bucket.give_back(*rate));
        }
        Ok((taken == buckets.len()).then_some(Proof::Unproven))
    }

    fn unproven_buckets(&self, key: LimitKey, rate: u32) -> [(&Bucket, u32); 3] {
        let half = UNPROVEN_BUCKETS / 2;
        [
            (&self.unproven[key.credential as usize % half], rate),
            (&self.unproven[half + key.address as usize % half], rate * PER_ADDRESS),
            (&self.all_unproven, rate * FOR_ALL),
        ]
    }

    /// Takes from the caller's quota first, so that a refused caller uses none of its workspace's.
    fn take_quota(
        &self,
        key: LimitKey,
        caller: Arc<Account>,
        limits: &Limits,
    ) -> Result<InFlightGuard, Status> {
        let mut guard = InFlightGuard::default();
        guard.is_long_running = key.is_long_running;
        guard.take(0, caller, limits.per_caller(), PER_CALLER)?;
        if let Some(workspace) = key.workspace.and_then(|key| self.open_account(key)) {
            guard.take(1, workspace, limits.per_workspace(), PER_WORKSPACE)?;
        }
        Ok(guard)
    }

    fn find(&self, key: u64) -> Option<Arc<Account>> {
        let account = self.accounts.get(&key)?.clone();
        account.is_idle.store(false, Relaxed);
        Some(account)
    }

    /// Finds or creates an account. `None` while there are too many, in which case the caller stays unproven.
    fn open_account(&self, key: u64) -> Option<Arc<Account>> {
        self.find(key).or_else(|| {
            let is_full = self.accounts.len() >= MAX_ACCOUNTS;
            let mut swept = lock(&self.swept);
            if swept.elapsed() > if is_full { Duration::from_secs(5) } else { SWEEP_INTERVAL } {
                *swept = Instant::now();
                self.accounts.retain(|_, account| {
                    Arc::strong_count(account) > 1 || !account.is_idle.swap(true, Relaxed)
                });
            }
            (!is_full).then(|| self.accounts.entry(key).or_default().clone())
        })
    }
}

impl Permit<'_> {
    /// Records the response's status code. A success marks the caller as proven, unless `needs_access` is false.
    /// Fails if this was the caller's first success, and it is over a quota.
    pub fn settle(self, code: StatusCode, needs_access: bool) -> Result<InFlightGuard, Status> {
        let Self { limiter, limits, key, proof } = self;
        // Keep the caller's accounts in other workspaces, since each may have its own identity provider.
        if code == StatusCode::UNAUTHORIZED && matches!(proof, Proof::Proven(_)) {
            limiter.accounts.remove(&key.caller);
            limiter.accounts.remove(&key.credential);
        }
        let is_proof = needs_access && (code.is_success() || code == StatusCode::SWITCHING_PROTOCOLS);
        // Refund on 502 to 504 too: an outage is not the caller's fault, and its errors say more than a 429.
        let is_free = matches!(code.as_u16(), 101 | 200..=399 | 502..=504);
        let rate = limits.unproven_per_second;
        match proof {
            Proof::Proven(guard) => return Ok(guard),
            Proof::ProvenElsewhere(credential) if is_free => credential.rate.give_back(rate),
            Proof::Unproven if is_free => {
                limiter.unproven_buckets(key, rate).iter().for_each(|(bucket, rate)| bucket.give_back(*rate));
            }
            _ => {}
        }
        let caller = is_proof.then(|| {
            let (credential, caller) =
                (limiter.open_account(key.credential)?, limiter.open_account(key.caller)?);
            caller.credential.get_or_init(|| credential);
            Some(caller)
        });
        caller
            .flatten()
            .map_or(Ok(InFlightGuard::default()), |caller| limiter.take_quota(key, caller, limits))
    }
}

impl InFlightGuard {
    fn take(
        &mut self,
        index: usize,
        account: Arc<Account>,
        quota: Quota,
        keys: [&'static str; 3],
    ) -> Result<(), Status> {
        let kind = usize::from(self.is_long_running);
        let limit = [quota.in_flight, quota.watches][kind];
        let has_room = |open: u32| (limit == 0 || open < limit).then_some(open + 1);
        account.open[kind]
            .fetch_update(Relaxed, Relaxed, has_room)
            .map_err(|_| exceeded(keys[1 + kind], limit))?;
        match self.accounts[index].insert(account).rate.take(quota.requests_per_second) {
            true => Ok(()),
            false => Err(exceeded(keys[0], quota.requests_per_second)),
        }
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        for account in self.accounts.iter().flatten() {
            account.open[usize::from(self.is_long_running)].fetch_sub(1, Relaxed);
        }
    }
}

fn exceeded(key: &'static str, limit: u32) -> Status {
    METRICS.throttled.of(key).inc();
    Status::too_many(format!("too many requests: vwproxy's limits.{key} is {limit}"))
}
