//! A copy's latest changes, with which it answers the later pages of a list at the first page's revision. No I/O.

use std::{collections::VecDeque, sync::Arc};

use crate::replica::source::SourceObject;

#[derive(Default)]
pub struct Changes {
    /// The oldest revision to which all later changes can be undone.
    pub since: u64,
    pub bytes: usize,
    entries: VecDeque<(u64, Undo)>,
}

/// What reverts one change.
pub enum Undo {
    Restore(Arc<SourceObject>),
    Remove(Arc<SourceObject>),
}

impl Changes {
    pub fn since(revision: u64) -> Self {
        Self { since: revision, ..Self::default() }
    }

    /// Adds the change at `revision`, and forgets the oldest ones beyond `max_bytes`.
    pub fn push(&mut self, revision: u64, undo: Undo, max_bytes: usize) {
        self.bytes += undo.object().memory();
        self.entries.push_back((revision, undo));
        while self.bytes > max_bytes
            && let Some((revision, oldest)) = self.entries.pop_front()
        {
            (self.since, self.bytes) = (revision, self.bytes - oldest.object().memory());
        }
    }

    /// The changes after `revision`, with the latest first.
    pub fn after(&self, revision: u64) -> impl Iterator<Item = &Undo> {
        self.entries.iter().rev().take_while(move |(at, _)| *at > revision).map(|(_, undo)| undo)
    }
}

impl Undo {
    pub fn object(&self) -> &Arc<SourceObject> {
        let (Self::Restore(object) | Self::Remove(object)) = self;
        object
    }
}
