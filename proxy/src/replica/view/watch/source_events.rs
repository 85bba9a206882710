//! The source's events for one watch of a view, across the ends and the failures of the shared watch.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::{
    dispatch::{Dispatchers, Member},
    state::WatchState,
};
use crate::{
    replica::{
        Replicas,
        source::{Change, FeedGroup, Subscription},
        view::ViewRead,
        watch::{Outage, Stop, TICK},
    },
    upstream::Error,
};

pub struct SourceEvents<'w> {
    group: Arc<FeedGroup>,
    /// Set if a replica has `consumerLabel`.
    dispatchers: Option<&'w Dispatchers>,
    phase: Phase,
    outage: Option<Outage>,
}

enum Phase {
    Subscribing(BoxFuture<'static, Result<Subscription, Error>>),
    /// Since this time. The subscription is missing only while it is offered to a dispatcher.
    Subscribed(Option<Subscription>, Instant),
    Dispatched(Member),
}

impl<'w> SourceEvents<'w> {
    pub fn new(replicas: &'w Replicas, read: &ViewRead, state: &WatchState) -> Self {
        let group = replicas.feeds.group(read.source.topic());
        let has_label = read.projection.replicas.iter().any(|replica| replica.spec.consumer_label.is_some());
        let dispatchers = has_label.then_some(&replicas.dispatchers);
        let member = dispatchers.and_then(|all| all.join(&group, &read.projection, state, &mut None));
        let phase = member.map_or_else(|| subscribe(&group, state.source, Duration::ZERO), Phase::Dispatched);
        Self { group, dispatchers, phase, outage: None }
    }

    /// Returns the events after `state`, to which all earlier ones must have been applied. Cancel-safe.
    pub async fn next(&mut self, read: &ViewRead, state: &WatchState) -> Result<Vec<Change>, Stop> {
        loop {
            let outcome = match &mut self.phase {
                Phase::Dispatched(member) => member.next().await,
                Phase::Subscribing(subscribing) => match subscribing.await {
                    Ok(subscription) => {
                        self.phase = Phase::Subscribed(Some(subscription), Instant::now());
                        continue;
                    }
                    Err(error) => Err(error),
                },
                Phase::Subscribed(subscription, since) => {
                    let join =
                        |all: &Dispatchers| all.join(&self.group, &read.projection, state, subscription);
                    if let Some(member) = self.dispatchers.and_then(join) {
                        (self.phase, self.outage) = (Phase::Dispatched(member), None);
                        continue;
                    }
                    let outcome = match subscription {
                        Some(subscription) => subscription.next().await,
                        None => Ok(None),
                    };
                    self.outage.take_if(|_| outcome.is_ok() || since.elapsed() > TICK);
                    outcome
                }
            };

            let delay = match outcome {
                Ok(Some(changes)) => return Ok(changes),
                Ok(None) => Duration::ZERO,
                Err(error) => {
                    self.outage.get_or_insert_with(Outage::begin).delay(&read.source, state.source, error)?
                }
            };
            self.phase = subscribe(&self.group, state.source, delay);
        }
    }
}

fn subscribe(group: &Arc<FeedGroup>, revision: u64, delay: Duration) -> Phase {
    let group = group.clone();
    Phase::Subscribing(Box::pin(async move {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        group.subscribe(revision).await
    }))
}
