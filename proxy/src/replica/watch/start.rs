//! Opens the source of a watch with cursors, before the client gets its 200.

use super::listed::Listed;
use crate::{
    api::Status,
    replica::{Replicas, merge::Merge, options::Start, read::Read, source::Subscription},
};

pub enum MergedStart {
    Listed(Listed),
    /// There is no subscription yet while a copy's source is unreachable.
    Resumed(Merge, Option<Subscription>),
}

pub async fn open(replicas: &Replicas, read: &mut Read) -> Result<MergedStart, Status> {
    let merge = match (&read.options.start, read.copy()) {
        (Start::Current | Start::WatchList, Some(copy)) => {
            return Ok(MergedStart::Listed(Listed::Copy(copy.select(&read.view))));
        }
        (Start::Current | Start::WatchList, None) => {
            let list = read.list_source(&read.view, None).await;
            return list.map(|list| MergedStart::Listed(list.into())).map_err(|error| read.status(error));
        }
        (Start::Now, Some(copy)) => Merge { source: copy.revision(), view: read.view.clone() },
        (Start::Now, None) => Merge {
            source: read.source_revision().await.map_err(|error| read.status(error))?,
            view: read.view.clone(),
        },
        (Start::At(version), _) => {
            let (view, cursor) = read.view_at(&version.clone()).await?;
            Merge { view, source: cursor.source }
        }
    };
    if read.copy().is_some_and(|copy| copy.age.is_some()) {
        return Ok(MergedStart::Resumed(merge, None));
    }
    let events = replicas.feeds.group(read.topic()).subscribe(merge.source).await;
    let events = events.map_err(|error| {
        read.copy().inspect(|copy| copy.note_watch_error(&error, merge.source));
        read.status(error)
    })?;
    Ok(MergedStart::Resumed(merge, Some(events)))
}
