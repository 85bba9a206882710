//! The task of one Share: decides when to check it, and writes its status.
//!
//! There is no leader. An instance writes only what it has just checked, only if the stored status says otherwise, and
//! only over the version that it has read. If the status keeps being changed back, it waits longer each time.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::OptionFuture;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    context::{Context, Role},
    object::ShareObject,
    provider::{IN_USE_INTERVAL, Provider, Share},
    status::Verdict,
    verify::Verifier,
};
use crate::{log::warn_once, metrics::METRICS};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// Soon enough to notice a new grant within 15 s.
const NOT_READY_INTERVAL: Duration = Duration::from_secs(10);
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// The ready Shares that nobody reads are checked this far apart on average, if `IDLE_INTERVAL` is not longer.
const IDLE_SPACING: Duration = Duration::from_millis(200);
const MAX_REWRITE_DELAY: Duration = Duration::from_secs(300);

pub struct Reconciler {
    context: Arc<Context>,
    provider: Arc<Provider>,
    share: Arc<Share>,
    /// Tells the open watches of the provider's consumers.
    signal: watch::Sender<()>,
    started: Instant,
    /// Where in the first round of idle checks this Share's falls, from 0 to 1.
    phase: f64,
    has_lost_source: bool,
    /// When the same status may be written again, and how much later after that.
    next_write: Instant,
    rewrite_delay: Duration,
}

impl Reconciler {
    pub fn new(
        context: Arc<Context>,
        provider: Arc<Provider>,
        share: Arc<Share>,
        signal: watch::Sender<()>,
    ) -> Self {
        let (started, phase) = (Instant::now(), fastrand::f64());
        Self {
            context,
            provider,
            share,
            signal,
            started,
            phase,
            has_lost_source: false,
            next_write: started,
            rewrite_delay: MIN_INTERVAL,
        }
    }

    pub async fn run(mut self) {
        let share = self.share.clone();
        loop {
            let due = self.due();
            if due.is_some_and(|due| due <= Instant::now()) {
                Box::pin(self.reconcile()).await;
                continue;
            }
            let source_lost =
                share.replica.as_ref().ok().map(|replica| replica.observed.source_lost.notified());
            tokio::select! {
                () = share.wake.notified() => {}
                Some(()) = OptionFuture::from(source_lost) => self.has_lost_source = true,
                Some(()) = OptionFuture::from(due.map(sleep_until)) => {}
            }
        }
    }

    /// When the next check is due, if any is.
    fn due(&self) -> Option<Instant> {
        let (checked, object) = (self.share.checked.borrow(), self.share.object.load());
        let (is_in_use, is_server) = (self.share.is_in_use(), self.context.role == Role::Server);
        let round = IDLE_SPACING * self.context.count.load(Relaxed) as u32;
        let Some(at) = checked.at else {
            // After a start, most Shares are ready and unread. Checking them all at once would be a burst on kcp.
            let is_settled = object.status.ready_at == Some(object.generation) && !is_in_use;
            return (is_in_use || is_server)
                .then(|| self.started + round.mul_f64(if is_settled { self.phase } else { 0.0 }));
        };
        let interval = match (&checked.error, &checked.verdict) {
            (None, Some(verdict)) => {
                let is_outdated = match self.share.accepted(&self.context.settings) {
                    Ok(_) => self.has_lost_source || verdict.export.is_none(),
                    Err(refusal) => verdict.not_accepted != Some(refusal),
                };
                let periodic = match verdict.refusal() {
                    _ if is_outdated => MIN_INTERVAL,
                    Some(_) if verdict.not_accepted.is_none() => NOT_READY_INTERVAL,
                    _ if is_in_use => IN_USE_INTERVAL,
                    Some(_) => IDLE_INTERVAL,
                    None => IDLE_INTERVAL.max(round),
                };
                let differs =
                    is_server && verdict.status_replacing(&object.status, object.generation).is_some();
                let until_write = self.next_write.saturating_duration_since(at).max(MIN_INTERVAL);
                if differs { periodic.min(until_write) } else { periodic }
            }
            (_, None) if is_in_use => MIN_INTERVAL,
            _ if is_in_use => NOT_READY_INTERVAL,
            // Many Shares fail together in an outage.
            _ => NOT_READY_INTERVAL.max(round),
        };
        Some(at + interval)
    }

    async fn reconcile(&mut self) {
        let (context, provider, share) = (self.context.clone(), self.provider.clone(), self.share.clone());
        let object = share.object.load_full();
        let is_new = share.checked.borrow().at.is_none() && object.status.ready_at != Some(object.generation);
        let is_urgent = is_new || share.is_in_use();
        let _permits = (provider.checks.acquire(is_urgent).await, context.checks.acquire(is_urgent).await);

        let (at, has_lost_source) = (Some(Instant::now()), std::mem::take(&mut self.has_lost_source));
        let outcome = Verifier { context: &context, provider: &provider, share: &share, has_lost_source }
            .verify()
            .await;
        let verdict = match outcome {
            Ok(verdict) => Arc::new(verdict),
            Err(error) => {
                return share.checked.send_modify(|it| (it.at, it.error) = (at, Some(error.to_string())));
            }
        };
        let has_changed = share.checked.borrow().verdict.as_ref() != Some(&verdict);
        share.checked.send_modify(|it| (it.at, it.error, it.verdict) = (at, None, Some(verdict.clone())));
        if has_changed {
            (self.next_write, self.rewrite_delay) = (Instant::now(), MIN_INTERVAL);
            self.signal.send_replace(());
        }
        if verdict.refusal().is_some() {
            context
                .replicas
                .copies
                .retain_of_provider(&provider.cluster, |it, _| it.spec.share.as_ref() != Some(&share.id));
        }
        if context.role == Role::Server {
            self.write_status(&verdict, &object).await;
        }
    }

    /// `object` is from before the check, so that the verdict never replaces a newer one.
    async fn write_status(&mut self, verdict: &Verdict, object: &ShareObject) {
        let Some(status) = verdict.status_replacing(&object.status, object.generation) else { return };
        if Instant::now() < self.next_write {
            return;
        }
        let outcome = match self.provider.endpoint.write_status(&self.provider.cluster, object, status).await
        {
            Ok(()) => "ok",
            // Another instance was faster, or the Share has changed.
            Err(error) if matches!(error.code(), Some(404 | 409)) => "conflict",
            Err(error) => {
                warn_once(&format!("cannot write the status of a Share: {error}"));
                "failed"
            }
        };
        METRICS.share_writes.of(outcome).inc();
        self.next_write = Instant::now() + self.rewrite_delay;
        self.rewrite_delay = MAX_REWRITE_DELAY.min(self.rewrite_delay * 2);
    }
}
