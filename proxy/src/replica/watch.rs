//! Starts a replica's watch, and ends it for reasons outside its own stream.

mod driver;

use std::sync::Arc;

use driver::{Driver, GRACE, Opening, RENEW_SECONDS, Stop, TICK, until};
use http::StatusCode;
use tokio::time::{Instant, sleep};

use super::{Replicas, merge::Merge, options::Start, read::Read};
use crate::{
    api::{
        Response, Status,
        body::{self, BoxError, Stalled},
        json_response,
    },
    auth::Review,
    catalog::{Freshness, Replica},
    workspace::Workspace,
};

pub async fn serve(replicas: Arc<Replicas>, mut read: Read, review: Review) -> Result<Response, Status> {
    // The source is asked before the 200, so that a bad selector is an HTTP error.
    let opening = match open(&mut read).await {
        Err(status) if status.code == StatusCode::GONE => return Ok(status.into_watch_response()),
        opening => opening?,
    };
    Ok(json_response(body::streamed(async move |writer| {
        let deadline = read.options.timeout.map(|timeout| Instant::now() + timeout);
        let (replica, consumer) = (read.replica.clone(), read.consumer.clone());
        let driver = Driver::new(read, &writer, deadline);
        // The driver sends whole events only, so it may be dropped at any point.
        let outcome = tokio::select! {
            outcome = driver.run(opening) => outcome,
            status = replicas.reviews.revoked(&review) => Err(Stop::Tell(status)),
            status = displaced(&replicas, &replica, &consumer) => Err(Stop::Tell(status)),
            () = until(deadline.map(|deadline| deadline + GRACE)) => Ok(()),
            () = replicas.shutdown.cancelled() => Ok(()),
        };
        match outcome {
            Ok(()) => Ok(()),
            Err(Stop::Tell(status)) => Ok(writer.send(status.to_event()).await?),
            Err(Stop::Source(error)) => Err(BoxError::from(error)),
            Err(Stop::Stalled) => Err(Stalled.into()),
        }
    })))
}

async fn open(read: &mut Read) -> Result<Opening, Status> {
    let merge = match &read.options.start {
        Start::Current | Start::WatchList => {
            let list = read.list_source(read.resource.namespace.as_deref(), None).await;
            return list.map(Opening::Listed).map_err(|error| read.status(error));
        }
        Start::Now => Merge {
            source: read.source_revision().await.map_err(|error| read.status(error))?,
            view: read.view.clone(),
        },
        Start::At(version) => {
            let (view, cursor) = read.recall(&version.clone()).await?;
            Merge { view, source: cursor.source }
        }
    };
    let events = read.watch_source(merge.source, RENEW_SECONDS).await.map_err(|error| read.status(error))?;
    Ok(Opening::Resumed(merge, events))
}

/// Returns once the consumer serves the type itself.
async fn displaced(replicas: &Replicas, replica: &Replica, consumer: &Workspace) -> Status {
    loop {
        sleep(TICK).await;
        if replicas.catalog.yields_in(replica, consumer, Freshness::Cached).await == Ok(true) {
            return Status::expired(format!(
                "the workspace now serves {} itself; list again",
                replica.resource()
            ));
        }
    }
}
