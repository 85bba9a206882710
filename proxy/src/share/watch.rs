//! Ends an open watch once its workspace gets other Shares of the type, so that its client lists again.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::future::{OptionFuture, select_all};
use tokio::time::sleep;

use super::{Shares, claim::Wanted, consumer::Followed};
use crate::{
    api::{Status, ending::Ending, request::Resource},
    digest::{self, Digest},
    replica::{Candidates, Withdrawal},
};

/// Looking this often keeps the Shares in use, and notices a lost shard.
const TICK: Duration = Duration::from_secs(15);

pub struct OpenWatch {
    shares: Arc<Shares>,
    followed: Followed,
    resource: Resource,
    /// A digest of what the replicas that serve the watch show.
    served: Digest,
    pub withdrawal: Withdrawal,
}

impl OpenWatch {
    pub fn new(
        shares: Arc<Shares>,
        followed: Followed,
        resource: Resource,
        replicas: &Candidates,
    ) -> Box<Self> {
        Box::new(Self {
            shares,
            followed,
            resource,
            served: digest_of(replicas),
            withdrawal: Withdrawal::default(),
        })
    }

    pub async fn ending(mut self: Box<Self>) -> Ending {
        loop {
            // Subscribed before the Shares are read, so that no change is missed.
            let bindings = self.followed.bindings.current().unwrap_or_default();
            let wanted = Wanted::Type(&self.resource.group, &self.resource.resource);
            let mut signals: Vec<_> = wanted
                .bindings(&bindings)
                .map(|it| self.shares.index.signal(&it.export.cluster).subscribe())
                .collect();

            match Box::pin(self.shares.replicas_in(&mut self.followed, &self.resource)).await {
                Ok(replicas) if digest_of(&replicas) == self.served => {}
                // The watch ends itself, after the DELETED events that a client cannot get from a relist's 404.
                Ok(replicas) if replicas.is_empty() => {
                    self.withdrawal.0.cancel();
                    return pending().await;
                }
                Ok(_) => {
                    let status = Status::expired("the Shares of this type have changed; list again");
                    return Ending {
                        status: Some(status),
                        delay: self.shares.context.replicas.relists.delay(),
                    };
                }
                // The client resumes, and is told what is wrong.
                Err(_) => return Ending::default(),
            }

            let has_providers = !signals.is_empty();
            let signalled =
                has_providers.then(|| select_all(signals.iter_mut().map(|it| Box::pin(it.changed()))));
            let follower = &mut self.followed.bindings;
            let rebound = async {
                while follower.current().is_ok_and(|now| now.version() == bindings.version()) {
                    follower.changed().await;
                }
            };
            tokio::select! {
                () = rebound => {}
                Some(_) = OptionFuture::from(signalled) => {}
                () = sleep(TICK), if has_providers => {}
            }
        }
    }
}

fn digest_of(replicas: &Candidates) -> Digest {
    digest::of(replicas.iter().map(|replica| replica.view_key))
}
