//! Limits on rate, requests in flight and open watches.
//!
//! Anyone can make up a token or a workspace's name. So a caller gets an account in a workspace,
//! and counts against that workspace, only once a request of its has succeeded there. Until then it
//! draws on buckets whose number is fixed, and gets its token back when it succeeds.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    net::IpAddr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use http::StatusCode;
use tokio::time::{Instant, sleep};

use crate::{
    api::Status,
    config::{Limits, Quota},
    metrics::METRICS,
    rate::Bucket,
    sync::lock,
};

const MAX_ACCOUNTS: usize = 500_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);
const STRANGERS_BUCKETS: usize = 4_096;
/// As multiples of `unprovenPerSecond`: one bad token cannot use up its address's, nor one address everyone's.
const PER_ADDRESS: u32 = 2;
const FOR_ALL: u32 = 10;
/// How long an unproven request waits for those before it to succeed.
const PAUSES_MS: [u64; 7] = [20, 50, 100, 200, 400, 800, 1600];

const PER_CALLER: [&str; 3] = ["perCaller.requestsPerSecond", "perCaller.inFlight", "perCaller.watches"];
const PER_WORKSPACE: [&str; 3] =
    ["perWorkspace.requestsPerSecond", "perWorkspace.inFlight", "perWorkspace.watches"];

pub struct Limiter {
    /// Accounts go by a keyed hash, so no credential is kept.
    keys: RandomState,
    accounts: DashMap<u64, Arc<Account>>,
    swept: Mutex<Instant>,
    strangers: Box<[Bucket]>,
    all_strangers: Bucket,
}

#[derive(Default)]
struct Account {
    rate: Bucket,
    /// Requests in flight, and watches.
    open: [AtomicU32; 2],
    /// Since the last sweep.
    is_idle: AtomicBool,
    /// Keeps a caller's credential from being swept while the caller is at work.
    credential: OnceLock<Arc<Self>>,
}

/// Whose request it is, and where.
#[derive(Clone, Copy)]
pub struct Party {
    credential: u64,
    address: u64,
    /// The credential in the workspace.
    caller: u64,
    /// Unset where success shows no right in a single workspace.
    workspace: Option<u64>,
    is_long_running: bool,
}

/// Leave to make one request.
pub struct Ticket<'a> {
    limiter: &'a Limiter,
    limits: &'a Limits,
    party: Party,
    standing: Standing,
}

enum Standing {
    Proven(Places),
    /// The credential has succeeded in another workspace.
    Known(Arc<Account>),
    Stranger,
}

/// Counts as open until dropped.
#[derive(Default)]
pub struct Places {
    accounts: [Option<Arc<Account>>; 2],
    is_long_running: bool,
}

impl Limiter {
    pub fn new() -> Self {
        Self {
            keys: RandomState::new(),
            accounts: DashMap::new(),
            swept: Mutex::new(Instant::now()),
            strangers: (0..STRANGERS_BUCKETS).map(|_| Bucket::default()).collect(),
            all_strangers: Bucket::default(),
        }
    }

    /// With `is_shared`, the request also counts against `workspace` as a whole.
    pub fn party(
        &self,
        credential: impl Hash,
        address: IpAddr,
        workspace: &str,
        is_shared: bool,
        is_long_running: bool,
    ) -> Party {
        let credential = self.keys.hash_one(("credential", credential));
        // One host has a whole /64.
        let network = match address.to_canonical() {
            IpAddr::V4(address) => u128::from(address.to_bits()) << 64,
            IpAddr::V6(address) => address.to_bits() >> 64,
        };
        Party {
            credential,
            address: self.keys.hash_one(("address", network)),
            caller: self.keys.hash_one((credential, workspace, is_shared)),
            workspace: is_shared.then(|| self.keys.hash_one(("workspace", workspace))),
            is_long_running,
        }
    }

    pub async fn admit<'a>(&'a self, party: Party, limits: &'a Limits) -> Result<Ticket<'a>, Status> {
        let mut pauses = PAUSES_MS.iter();
        loop {
            if let Some(standing) = self.standing(party, limits)? {
                return Ok(Ticket { limiter: self, limits, party, standing });
            }
            let Some(pause) = pauses.next() else {
                METRICS.throttled.of("unprovenPerSecond").inc();
                return Err(Status::too_many(
                    "too many requests with this credential, or from this address, have been refused; \
                     check the credential and the workspace, or raise vwproxy's limits.unprovenPerSecond",
                ));
            };
            sleep(Duration::from_millis(fastrand::u64(pause / 2..pause * 3 / 2))).await;
        }
    }

    /// `None` if the request has to wait.
    fn standing(&self, party: Party, limits: &Limits) -> Result<Option<Standing>, Status> {
        if let Some(caller) = self.find(party.caller) {
            return self.take_places(party, caller, limits).map(|places| Some(Standing::Proven(places)));
        }
        // Else a tenant could leave its workspace's rate behind with a new token for each request.
        let rate = limits.per_workspace().requests_per_second;
        if party
            .workspace
            .and_then(|key| self.find(key))
            .is_some_and(|workspace| !workspace.rate.has_token(rate))
        {
            return Err(exceeded(PER_WORKSPACE[0], rate));
        }
        let rate = limits.unproven_per_second;
        if let Some(credential) = self.find(party.credential) {
            return Ok(credential.rate.take(rate).then_some(Standing::Known(credential)));
        }
        let buckets = self.strangers_buckets(party, rate);
        let taken = buckets.iter().take_while(|(bucket, rate)| bucket.take(*rate)).count();
        if taken < buckets.len() {
            buckets[..taken].iter().for_each(|(bucket, rate)| bucket.give_back(*rate));
        }
        Ok((taken == buckets.len()).then_some(Standing::Stranger))
    }

    fn strangers_buckets(&self, party: Party, rate: u32) -> [(&Bucket, u32); 3] {
        let half = STRANGERS_BUCKETS / 2;
        [
            (&self.strangers[party.credential as usize % half], rate),
            (&self.strangers[half + party.address as usize % half], rate * PER_ADDRESS),
            (&self.all_strangers, rate * FOR_ALL),
        ]
    }

    /// The caller's quota comes first, so that what it is refused costs its workspace nothing.
    fn take_places(&self, party: Party, caller: Arc<Account>, limits: &Limits) -> Result<Places, Status> {
        let mut places = Places::default();
        places.is_long_running = party.is_long_running;
        places.take(0, caller, limits.per_caller(), PER_CALLER)?;
        if let Some(workspace) = party.workspace.and_then(|key| self.open_account(key)) {
            places.take(1, workspace, limits.per_workspace(), PER_WORKSPACE)?;
        }
        Ok(places)
    }

    fn find(&self, key: u64) -> Option<Arc<Account>> {
        let account = self.accounts.get(&key)?.clone();
        account.is_idle.store(false, Relaxed);
        Some(account)
    }

    /// `None` while there is no room, and its caller then stays unproven.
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

impl Ticket<'_> {
    /// Takes the answer's code. `needs_access` is unset for what servers tell anyone, such as their health.
    /// `Err` is for a first success that is over a quota.
    pub fn settle(self, code: StatusCode, needs_access: bool) -> Result<Places, Status> {
        let Self { limiter, limits, party, standing } = self;
        // Another workspace may have an identity provider of its own.
        if code == StatusCode::UNAUTHORIZED && matches!(standing, Standing::Proven(_)) {
            limiter.accounts.remove(&party.caller);
            limiter.accounts.remove(&party.credential);
        }
        let is_proof = needs_access && (code.is_success() || code == StatusCode::SWITCHING_PROTOCOLS);
        // An outage is not the caller's doing, and its errors say more than a 429.
        let is_free = matches!(code.as_u16(), 101 | 200..=399 | 502..=504);
        let rate = limits.unproven_per_second;
        match standing {
            Standing::Proven(places) => return Ok(places),
            Standing::Known(credential) if is_free => credential.rate.give_back(rate),
            Standing::Stranger if is_free => {
                limiter
                    .strangers_buckets(party, rate)
                    .iter()
                    .for_each(|(bucket, rate)| bucket.give_back(*rate));
            }
            _ => {}
        }
        let caller = is_proof.then(|| {
            let (credential, caller) =
                (limiter.open_account(party.credential)?, limiter.open_account(party.caller)?);
            caller.credential.get_or_init(|| credential);
            Some(caller)
        });
        caller.flatten().map_or(Ok(Places::default()), |caller| limiter.take_places(party, caller, limits))
    }
}

impl Places {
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

impl Drop for Places {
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
