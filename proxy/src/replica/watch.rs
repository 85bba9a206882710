//! Starts a filtered watch, and ends it on a timeout, on revoked access, or when the replica no longer applies.

mod driver;
mod relay;
mod stop;

use std::{sync::Arc, time::Duration};

use driver::Driver;
use http::StatusCode;
use stop::Stop;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Freshness, Replica, ReplicaMatch, Replicas, SourceError, present::Versions, read::Read};
use crate::{
    api::{
        Response, Status,
        body::{self, BoxError, Stalled},
        json_response,
    },
    auth::AccessReview,
    workspace::Workspace,
};

/// How long past its timeout a watch may take to end by itself.
const GRACE: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_secs(10);

/// The source's response, which is requested before the client gets its 200.
enum Opening {
    Merged(driver::MergedStart),
    Relayed(Box<relay::RelayedStart>),
}

pub async fn serve(
    replicas: Arc<Replicas>,
    mut read: Box<Read>,
    review: Box<AccessReview>,
) -> Result<Response, Status> {
    // Open the source before sending the 200, so that a bad selector gives an HTTP error.
    let opening = match read.versions {
        Versions::Merged => Opening::Merged(driver::open(&replicas, &mut read).await?),
        _ => Opening::Relayed(Box::new(relay::open(&mut read).await?)),
    };
    Ok(json_response(body::streamed(async move |writer| {
        let deadline = read.options.timeout.map(|timeout| Instant::now() + timeout);
        let consumer = read.consumer.clone();
        let rerouted = read
            .rerouted
            .as_ref()
            .map(|rerouted| (rerouted.replica.clone(), rerouted.source.served.namespaced));
        let superseded = async {
            let (replica, namespaced) = rerouted.as_ref()?;
            Some(superseded(&replicas, replica, *namespaced, &consumer).await)
        };
        let streaming = async {
            match opening {
                Opening::Merged(opening) => {
                    Driver::new(&replicas, &mut read, &writer, deadline).run(opening).await
                }
                Opening::Relayed(opening) => {
                    Box::pin(relay::run(&mut read, *opening, &writer, deadline)).await
                }
            }
        };
        // Only whole events are sent, so the stream may be dropped at any point.
        let outcome = tokio::select! {
            biased;
            () = until(deadline.map(|deadline| deadline + GRACE)) => Ok(()),
            status = replicas.services.authorizer.revoked(&review) => Err(Stop::Error(status)),
            Some(why) = superseded => Err(Stop::relist(&why)),
            outcome = streaming => outcome,
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(Stop::Error(status)) => {
                if status.code == StatusCode::GONE {
                    replicas.relists.wait().await;
                }
                Ok(writer.send(status.to_event()).await?)
            }
            Err(Stop::Source(error)) => Err(BoxError::from(error)),
            Err(Stop::Stalled) => Err(Stalled.into()),
        }
    })))
}

/// Returns the reason once the consumer serves the type itself, or the type's scope has changed. A removed
/// or unbound type is handled by the stream instead, which still has DELETED events to send.
async fn superseded(
    replicas: &Replicas,
    replica: &Replica,
    namespaced: bool,
    consumer: &Arc<Workspace>,
) -> String {
    loop {
        sleep(TICK).await;
        if let Ok(ReplicaMatch::Conflict) = Box::pin(replicas.match_in(replica, consumer)).await {
            return format!("the workspace now serves {} itself", replica.resource());
        }
        match Box::pin(replicas.sources.info(replica, Freshness::Cached)).await {
            Ok(now) if now.served.namespaced == namespaced => {}
            Err(SourceError::Unavailable(_) | SourceError::TypeNotFound(_)) => {}
            _ => return format!("{} has changed its scope", replica.resource()),
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
