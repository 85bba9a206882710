//! The reasons for which a watch ends before its timeout.

use crate::{api::Status, rewrite::Malformed, upstream::Error, workspace::TrackerError};

pub enum Stop {
    /// Ends the watch with an ERROR event.
    Error(Status),
    /// The source failed. The watch is retried if the client has missed nothing, and aborted otherwise.
    Source(Error),
}

impl Stop {
    pub fn relist(why: &str) -> Self {
        Self::Error(Status::expired(format!("{why}; list again")))
    }

    pub fn unbound() -> Self {
        Self::relist("the APIBinding that gave the workspace this type is gone or has changed")
    }
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Error(status)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Source(error)
    }
}

impl From<Malformed> for Stop {
    fn from(malformed: Malformed) -> Self {
        Self::Source(malformed.into())
    }
}

impl From<TrackerError> for Stop {
    fn from(error: TrackerError) -> Self {
        Self::Error(match error {
            TrackerError::Gone(_) => Status::expired(error.to_string()),
            TrackerError::Unavailable(_) => error.into(),
        })
    }
}
