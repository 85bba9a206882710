//! Starts a filtered watch, and ends it on a timeout, on revoked access, or when the replica no longer applies.

mod driver;
mod listed;
mod relay;
mod retry;
mod start;
mod stop;

use std::{
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use driver::Driver;
pub use driver::PART_BYTES;

use http::StatusCode;
pub use retry::Outage;
pub use stop::Stop;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Candidates, Freshness, ReplicaMatch, Replicas, SourceError, copy::Lease, read::Read};
use crate::{
    api::{
        Response, Status,
        body::{self, Backlog, BoxError, Writer},
        json_response,
        query::Query,
    },
    auth::AccessReview,
    sync::Seldom,
    workspace::Workspace,
};

/// How long past its timeout a watch may take to end by itself.
const GRACE: Duration = Duration::from_secs(3);
pub const TICK: Duration = Duration::from_secs(10);

/// The source's response, which is requested before the client gets its 200.
enum Opening {
    Merged(Box<start::MergedStart>),
    Relayed(Box<relay::RelayedStart>),
}

pub async fn serve(
    replicas: Arc<Replicas>,
    mut read: Box<Read>,
    review: Box<AccessReview>,
) -> Result<Response, Status> {
    // Open the source before sending the 200, so that a bad selector gives an HTTP error.
    let opening = match read.versions.is_merged() {
        true => Opening::Merged(Box::new(start::open(&replicas, &mut read).await?)),
        false => Opening::Relayed(Box::new(relay::open(&mut read).await?)),
    };
    // What only the request needed would otherwise stay in memory for as long as the watch.
    read.origin.trace = None;
    if read.versions.is_merged() {
        read.options.versions = Query::default();
    }
    let backlog = Backlog::new();
    let extension = backlog.clone();
    let mut response = json_response(body::streamed(async move |writer| {
        let lifetime = Lifetime::of(&read, read.rerouted.iter().map(|it| it.replica.clone()).collect());
        let deadline = lifetime.deadline;
        let streaming = pin!(async {
            match opening {
                Opening::Merged(opening) => {
                    Driver::new(&replicas, &mut read, &writer, backlog, deadline).run(opening).await
                }
                Opening::Relayed(opening) => {
                    Box::pin(relay::run(&mut read, *opening, &writer, deadline)).await
                }
            }
        });
        lifetime.run(&replicas, &review, &writer, streaming).await
    }));
    response.extensions_mut().insert(extension);
    Ok(response)
}

/// What ends a watch from outside its stream of events.
pub struct Lifetime {
    pub deadline: Option<Instant>,
    copy: Option<CancellationToken>,
    consumer: Arc<Workspace>,
    replicas: Candidates,
    is_namespaced: bool,
}

impl Lifetime {
    /// Boxed, so that an idle watch has no room for two copies of it.
    pub fn of(read: &Read, replicas: Candidates) -> Box<Self> {
        Box::new(Self {
            deadline: read.options.timeout.map(|timeout| Instant::now() + timeout),
            copy: read.copy().map(Lease::dropped),
            consumer: read.consumer.clone(),
            replicas,
            is_namespaced: read.is_namespaced(),
        })
    }

    /// Runs `streaming` until it or the watch ends, and sends the last ERROR event if there is one.
    pub async fn run(
        &self,
        replicas: &Replicas,
        review: &AccessReview,
        writer: &Writer,
        streaming: Pin<&mut impl Future<Output = Result<(), Stop>>>,
    ) -> Result<(), BoxError> {
        let interrupted = Seldom::new(Box::pin(async {
            tokio::select! {
                biased;
                () = until(self.deadline.map(|deadline| deadline + GRACE)) => Ok(()),
                // The client resumes without the copy, and the source decides what it gets.
                Some(()) = self.copy_dropped() => Ok(()),
                status = replicas.services.authorizer.revoked(review) => Err(Stop::Error(status)),
                Some(why) = self.superseded(replicas) => Err(Stop::relist(&why)),
            }
        }));
        // Only whole events are sent, so the stream may be abandoned at any point.
        let outcome = tokio::select! {
            biased;
            outcome = interrupted => outcome,
            outcome = streaming => outcome,
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(Stop::Error(status)) => {
                if status.code == StatusCode::GONE {
                    Box::pin(replicas.relists.wait()).await;
                }
                writer.send(status.to_event()).await;
                Ok(())
            }
            Err(Stop::Source(error)) => Err(BoxError::from(error)),
        }
    }

    async fn copy_dropped(&self) -> Option<()> {
        self.copy.as_ref()?.cancelled().await;
        if self.replicas.iter().any(|replica| replica.spec.share.is_some()) {
            Box::pin(sleep(retry::WITHDRAWAL_WAIT)).await;
        }
        Some(())
    }

    /// Returns the reason once the consumer serves the type itself, or the type's scope has changed. A removed
    /// or unbound type is handled by the stream instead, which still has DELETED events to send.
    async fn superseded(&self, replicas: &Replicas) -> Option<String> {
        self.replicas.first()?;
        loop {
            sleep(TICK).await;
            for replica in &self.replicas {
                if let Ok(ReplicaMatch::Conflict) = Box::pin(replicas.match_in(replica, &self.consumer)).await
                {
                    return Some(format!("the workspace now serves {} itself", replica.resource()));
                }
                match Box::pin(replicas.sources.info(replica, Freshness::Cached)).await {
                    Ok(now) if now.served.namespaced == self.is_namespaced => {}
                    Err(SourceError::Unavailable(_) | SourceError::TypeNotFound(_)) => {}
                    _ => return Some(format!("{} has changed its scope", replica.resource())),
                }
            }
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
