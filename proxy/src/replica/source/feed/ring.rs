//! A ring buffer of one watch's latest events, which each reader reads at its own pace. No I/O.

use std::{collections::VecDeque, sync::Arc};

use crate::{
    replica::source::{CommonEdits, SourceObject},
    rewrite::{Event, EventType, Item, Malformed, Table},
};

/// The size at which one read stops, and how far a feed may run ahead of its fastest reader.
pub const STEP_BYTES: u64 = 64 << 10;

/// A watch event, parsed once for all readers.
#[derive(Clone)]
pub struct Change {
    pub kind: EventType,
    pub revision: u64,
    /// `None` in a bookmark.
    pub object: Option<Arc<SourceObject>>,
}

/// The ring buffer. A `place` is an offset, in bytes pushed since the ring was created.
pub struct Ring {
    /// Each event, with the offset of its end.
    changes: VecDeque<(u64, Change)>,
    start: u64,
    /// Every event after this revision is in the ring, or still to come.
    floor: u64,
    /// The highest offset that any reader has reached.
    taken: u64,
}

impl Change {
    /// Parses an event. Also returns a Table's columns, which only a watch's first event has.
    pub fn parse<'a>(
        Event { kind, object }: Event<'a>,
        is_table: bool,
        edits: &CommonEdits,
    ) -> Result<(Self, Option<&'a [u8]>), Malformed> {
        let table = is_table.then(|| Table::parse(object)).transpose()?;
        let raw = table.as_ref().map_or(object, Table::row);
        let item = Item::parse(raw, is_table)?;
        let object = (kind != EventType::Bookmark).then(|| edits.object(&item).map(Arc::new)).transpose()?;
        let change = Self { kind, revision: item.revision()?, object };
        Ok((change, table.and_then(|table| table.columns)))
    }

    pub fn size(&self) -> usize {
        self.object.as_ref().map_or(0, |object| object.template.len())
    }
}

impl Ring {
    pub fn after(revision: u64) -> Self {
        Self { changes: VecDeque::new(), start: 0, floor: revision, taken: 0 }
    }

    pub fn head(&self) -> u64 {
        self.changes.back().map_or(self.floor, |(_, change)| change.revision)
    }

    /// Appends an event. Above `capacity`, evicts the oldest events that at least one reader has read.
    pub fn push(&mut self, mut change: Change, capacity: u64) {
        // An idle type's bookmark can be older than the watch's start. Revisions must not go backwards.
        if change.kind == EventType::Bookmark {
            change.revision = change.revision.max(self.head());
        }
        let end = self.end() + (change.size() + 2 * size_of::<SourceObject>()) as u64;
        self.changes.push_back((end, change));
        while end - self.start > capacity
            && let Some((after, oldest)) = self.changes.pop_front_if(|(after, _)| *after <= self.taken)
        {
            (self.start, self.floor) = (after, oldest.revision);
        }
    }

    /// The offset of the first event after `revision`, or `None` if such events have been evicted.
    pub fn offset_after(&self, revision: u64) -> Option<u64> {
        let had = self.changes.partition_point(|(_, change)| change.revision <= revision);
        (revision >= self.floor).then(|| had.checked_sub(1).map_or(self.start, |last| self.changes[last].0))
    }

    /// Returns the next events and advances `place`. `None` if the events at `place` have been evicted.
    pub fn read(&mut self, place: &mut u64) -> Option<Vec<Change>> {
        let (from, mut changes) = (Some(*place).filter(|place| *place >= self.start)?, Vec::new());
        for (after, change) in self.changes.range(self.changes.partition_point(|(after, _)| *after <= from)..)
        {
            if *place - from >= STEP_BYTES {
                break;
            }
            *place = *after;
            changes.push(change.clone());
        }
        self.taken = self.taken.max(*place);
        Some(changes)
    }

    pub fn has_room(&self) -> bool {
        self.end() - self.taken < STEP_BYTES
    }

    fn end(&self) -> u64 {
        self.changes.back().map_or(self.start, |(after, _)| *after)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Objects of 0 to 39 KB.
    static OBJECTS: std::sync::LazyLock<Vec<Arc<SourceObject>>> = std::sync::LazyLock::new(|| {
        let type_meta = crate::rewrite::TypeMeta { api_version: "v1".into(), kind: "Thing".into() };
        let edits = CommonEdits { type_meta, keep_bookkeeping: true, is_rerouted: true };
        let object = |kilobytes: usize| {
            let object = serde_json::json!({"metadata": {"name": "a", "resourceVersion": "1"}, "data": "x".repeat(kilobytes << 10)});
            Arc::new(edits.object(&Item::parse(object.to_string().as_bytes(), false).unwrap()).unwrap())
        };
        (0..40).map(object).collect()
    });

    proptest! {
        #![proptest_config(crate::seeded(256))]

        /// A step is a write of this many KB, or a read by one of three readers.
        #[test]
        fn a_reader_misses_nothing_unless_it_is_told_and_the_ring_stays_bounded(
            steps in prop::collection::vec((0..5_usize, 0..40_usize), 0..200),
        ) {
            const CAPACITY: u64 = 100 << 10;
            let (mut ring, mut readers) = (Ring::after(7), [(0, 7); 3]);
            for (who, kilobytes) in steps {
                let Some((place, had)) = readers.get_mut(who) else {
                    if ring.has_room() {
                        ring.push(Change { kind: EventType::Added, revision: ring.head() + 1, object: Some(OBJECTS[kilobytes].clone()) }, CAPACITY);
                    }
                    prop_assert!(ring.end() - ring.start <= CAPACITY.max(STEP_BYTES + (41 << 10)));
                    continue;
                };
                prop_assert_eq!(ring.offset_after(*had), Some(*place).filter(|place| *place >= ring.start));
                let Some(changes) = ring.read(place) else {
                    (*place, *had) = (ring.offset_after(ring.head()).unwrap(), ring.head());
                    continue;
                };
                prop_assert_eq!(changes.is_empty(), *had == ring.head());
                for change in changes {
                    *had += 1;
                    prop_assert_eq!(change.revision, *had);
                }
            }
        }
    }
}
