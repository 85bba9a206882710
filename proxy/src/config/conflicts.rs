//! Finds entries that select the same requests but have different effects, without comparing every pair.
//!
//! Like a hash join, the search partitions the entries by one dimension after another: each path segment
//! from the start, each from the end, and then each attribute. It compares only within a partition.

use std::collections::{BTreeMap, BTreeSet};

use super::pattern::{PatternSet, common_path, is_pattern};

/// Segments further than this from both ends of a path are compared, but not partitioned by.
const MAX_SEGMENTS: usize = 16;
/// With no more patterns than this on one side, comparing costs less than partitioning.
const FEW: usize = 2;

/// The requests that one entry of the config selects.
pub struct Entry<'a, T> {
    /// For each attribute, such as the namespace, the values that match. `None` matches all.
    pub attributes: Vec<Option<BTreeSet<&'a str>>>,
    /// `None` matches all of kcp's workspaces under root.
    pub paths: Option<&'a [String]>,
    pub except: &'a PatternSet,
    /// Entries with equal effects never conflict.
    pub effect: T,
}

/// Returns the indexes of an earlier and a later entry, and a workspace in which they conflict.
/// Every entry that has a conflict is in some pair, and there are no more pairs than entries.
pub fn find<T: PartialEq>(entries: &[Entry<T>]) -> BTreeMap<(usize, usize), String> {
    let mut patterns = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let listed = entry.paths.into_iter().flatten().map(String::as_str).filter(|path| is_pattern(path));
        patterns.extend(listed.chain(entry.paths.is_none().then_some("root:**")).map(|path| (index, path)));
    }
    let segments = patterns.iter().map(|(_, path)| path.split(':').count()).max().unwrap_or(0);
    let found = vec![None; entries.len()];
    let mut search = Search { entries, segments: segments.min(MAX_SEGMENTS), found };
    search.join(patterns.clone(), &patterns, 0);
    let found = search.found.into_iter().enumerate().filter_map(|(a, found)| Some((a, found?)));
    found.map(|(a, (b, path))| ((a.min(b), a.max(b)), path)).collect()
}

pub fn attribute<'a>(values: impl IntoIterator<Item = &'a String>) -> BTreeSet<&'a str> {
    values.into_iter().map(String::as_str).collect()
}

/// An entry's index and one of its patterns.
type Pattern<'a> = (usize, &'a str);

struct Search<'a, T> {
    entries: &'a [Entry<'a, T>],
    segments: usize,
    /// For each entry, one that it conflicts with, and where.
    found: Vec<Option<(usize, String)>>,
}

impl<'a, T: PartialEq> Search<'a, T> {
    /// Looks in `others` for a conflict with each of `own` that has none yet.
    fn join(&mut self, mut own: Vec<Pattern<'a>>, others: &[Pattern<'a>], dimension: usize) {
        #[cfg(test)]
        super::pattern::WORK.with(|work| work.update(|count| count + own.len() + others.len()));
        own.retain(|(index, _)| self.found[*index].is_none());
        let dimensions = 2 * self.segments + self.entries.first().map_or(0, |entry| entry.attributes.len());
        if own.len().min(others.len()) <= FEW || dimension == dimensions {
            return self.compare(&own, others);
        }
        let (own_by_value, own_wildcards) = self.partition(&own, dimension);
        let (others_by_value, other_wildcards) = self.partition(others, dimension);
        own.retain(|pattern| self.values(*pattern, dimension).is_some());
        for (value, own) in own_by_value {
            self.join(own, others_by_value.get(value).map_or(&[][..], Vec::as_slice), dimension + 1);
        }
        self.join(own, &other_wildcards, dimension + 1);
        self.join(own_wildcards, others, dimension + 1);
    }

    /// Returns the patterns by their values in `dimension`, and those that match any value.
    fn partition(
        &self,
        patterns: &[Pattern<'a>],
        dimension: usize,
    ) -> (BTreeMap<&'a str, Vec<Pattern<'a>>>, Vec<Pattern<'a>>) {
        let (mut by_value, mut wildcards) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for &pattern in patterns {
            match self.values(pattern, dimension) {
                Some(values) => values.iter().for_each(|it| by_value.entry(*it).or_default().push(pattern)),
                None => wildcards.push(pattern),
            }
        }
        (by_value, wildcards)
    }

    fn values(&self, (index, pattern): Pattern<'a>, dimension: usize) -> Option<Vec<&'a str>> {
        let segments: &mut dyn Iterator<Item = &'a str> = match dimension / self.segments {
            0 => &mut pattern.split(':'),
            1 => &mut pattern.rsplit(':'),
            _ => {
                let values = self.entries[index].attributes[dimension - 2 * self.segments].as_ref()?;
                return Some(values.iter().copied().collect());
            }
        };
        // Past its end a pattern has the segment "". From a ** on, any segment can be at any position.
        let mut known = segments.chain(std::iter::repeat("")).take_while(|segment| *segment != "**");
        known.nth(dimension % self.segments).filter(|segment| *segment != "*").map(|segment| vec![segment])
    }

    fn compare(&mut self, own: &[Pattern], others: &[Pattern]) {
        let entries = self.entries;
        // A run of patterns with the entry's own effect is skipped in one step.
        let runs: Vec<_> = others.chunk_by(|a, b| entries[a.0].effect == entries[b.0].effect).collect();
        for &(index, pattern) in own {
            let a = &entries[index];
            let mut differing =
                runs.iter().copied().filter(|run| entries[run[0].0].effect != a.effect).flatten();
            let conflict = |&(other, other_pattern): &Pattern| {
                #[cfg(test)]
                super::pattern::WORK.with(|work| work.update(|count| count + 1));
                let b = &entries[other];
                let mut attributes = a.attributes.iter().zip(&b.attributes);
                if attributes.any(|both| matches!(both, (Some(a), Some(b)) if a.is_disjoint(b))) {
                    return None;
                }
                Some((other, common_path(pattern, other_pattern, [a.except, b.except])?))
            };
            self.found[index] = self.found[index].take().or_else(|| differing.find_map(conflict));
        }
    }
}
