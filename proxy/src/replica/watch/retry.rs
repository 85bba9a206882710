//! Decides whether a watch tries its source again after a failure, and how soon. No I/O.

use std::time::Duration;

use tokio::time::Instant;

use super::stop::Stop;
use crate::{
    replica::read::Read,
    rewrite::Malformed,
    upstream::{Backoff, Error},
};

/// How long the source may fail before the client is told. With a copy, the watch lasts as long as that does.
const TOLERANCE: Duration = Duration::from_secs(30);
/// A Share whose source is lost may be about to be withdrawn, and then its watches have DELETED events to send.
pub const WITHDRAWAL_WAIT: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(4);

/// A run of failures of one watch's source.
pub struct Outage {
    pub since: Instant,
    backoff: Backoff,
}

impl Outage {
    pub fn begin() -> Self {
        Self { since: Instant::now(), backoff: Backoff::up_to(MAX_BACKOFF) }
    }

    /// Returns the delay before the next attempt, after `error` in a watch that stands at `revision`.
    pub fn delay(&mut self, read: &Read, revision: u64, error: Error) -> Result<Duration, Stop> {
        read.copy().inspect(|copy| copy.note_watch_error(&error, revision));
        let is_too_long = read.copy().is_none() && self.since.elapsed() + error.retry_after() > TOLERANCE;
        let share =
            read.rerouted.as_ref().map(|it| &it.replica).filter(|replica| replica.spec.share.is_some());
        if let Some(share) = share
            .filter(|_| matches!(error.code(), Some(403 | 404)) && self.since.elapsed() < WITHDRAWAL_WAIT)
        {
            share.observed.source_lost.notify_one();
            return Ok(self.backoff.after(&error));
        }
        match &error {
            Error::Malformed(malformed) if *malformed != Malformed::Truncated => Err(Stop::Source(error)),
            _ if error.code() == Some(404) => {
                Err(Stop::relist("the replica's source no longer serves the type"))
            }
            _ if is_too_long || matches!(error.code(), Some(400 | 403 | 410 | 422)) => {
                Err(Stop::Error(read.status(error)))
            }
            _ => Ok(self.backoff.after(&error)),
        }
    }
}
