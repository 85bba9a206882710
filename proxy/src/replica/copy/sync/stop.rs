//! Which failures leave a copy stale, and which drop it.

use crate::{
    replica::{copy::memory::DoesNotFit, source::SourceError},
    rewrite::Malformed,
    upstream::Error,
    workspace::TrackerError,
};

/// Why the copy stopped being current.
pub enum Stop {
    /// The objects are kept, and served as stale.
    Interrupted(Error),
    Dropped(String),
    DoesNotFit(DoesNotFit),
    /// A Table has a column that counts from a time that the proxy cannot find.
    UnknownDates,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        match error.is_temporary() || error.code() == Some(410) {
            true => Self::Interrupted(error),
            false => Self::Dropped(error.to_string()),
        }
    }
}

impl From<Malformed> for Stop {
    fn from(malformed: Malformed) -> Self {
        Error::from(malformed).into()
    }
}

impl From<SourceError> for Stop {
    fn from(error: SourceError) -> Self {
        match error {
            SourceError::Unavailable(cause) => Self::Interrupted(Error::Broken(cause)),
            _ => Self::Dropped(error.to_string()),
        }
    }
}

impl From<TrackerError> for Stop {
    fn from(error: TrackerError) -> Self {
        match error {
            TrackerError::Gone(_) => Self::Dropped(error.to_string()),
            TrackerError::Unavailable(cause) => Self::Interrupted(Error::Broken(cause)),
        }
    }
}

impl From<DoesNotFit> for Stop {
    fn from(does_not_fit: DoesNotFit) -> Self {
        Self::DoesNotFit(does_not_fit)
    }
}
