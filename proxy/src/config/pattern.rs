//! Workspace path patterns: `*` is one segment, `**` is one or more.

use std::collections::{BTreeSet, HashSet, VecDeque};

/// How many search states `common_path` visits before it gives up.
const SEARCH_LIMIT: usize = 100_000;

pub fn is_literal(pattern: &str) -> bool {
    !pattern.contains('*')
}

pub fn matches(pattern: &str, path: &str) -> bool {
    let (mut pattern, mut path) = (pattern.split(':'), path.split(':'));
    // Where to go on if the latest ** has to take one more segment.
    let mut retry = None;
    loop {
        match (pattern.next(), path.next()) {
            (None, None) => return true,
            (Some("**"), Some(_)) => retry = Some((pattern.clone(), path.clone())),
            (Some(expected), Some(segment)) if expected == "*" || expected == segment => {}
            (Some(_), None) => return false,
            _ => {
                let Some((after, rest)) = &mut retry else { return false };
                rest.next();
                (pattern, path) = (after.clone(), rest.clone());
            }
        }
    }
}

/// The same for two selectors' `paths`, where none stands for all.
pub fn common_path_of(a: Option<&[String]>, b: Option<&[String]>, exceptions: &[&str]) -> Option<String> {
    let all = ["root:**".to_owned()];
    let [a, b] = [a, b].map(|paths| paths.unwrap_or(&all));
    a.iter().find_map(|first| b.iter().find_map(|second| common_path(first, second, exceptions)))
}

/// The shortest path that both patterns match and no exception does.
fn common_path(a: &str, b: &str, exceptions: &[&str]) -> Option<String> {
    let start: Vec<Progress> = [a, b].iter().chain(exceptions).map(|p| Progress::start(p)).collect();
    // Stands for every segment that no pattern spells out.
    let spelled = |name: &String| start.iter().any(|progress| progress.segments.contains(&name.as_str()));
    let other = (1..).map(|length| "x".repeat(length)).find(|name| !spelled(name))?;

    let mut seen = HashSet::new();
    let mut queue = VecDeque::from([(start, Vec::new())]);
    while let Some((state, path)) = queue.pop_front() {
        let (wanted, excepted) = state.split_at(2);
        if wanted.iter().all(Progress::is_match) && !excepted.iter().any(Progress::is_match) {
            return Some(path.join(":"));
        }
        let next: BTreeSet<&str> = state.iter().flat_map(Progress::expected_literals).collect();
        for segment in next.into_iter().chain([other.as_str()]) {
            let state: Vec<Progress> = state.iter().map(|progress| progress.step(segment)).collect();
            let alive = state[..2].iter().all(|progress| !progress.positions.is_empty());
            if alive && seen.len() < SEARCH_LIMIT && seen.insert(state.clone()) {
                queue.push_back((state, [path.as_slice(), &[segment]].concat()));
            }
        }
    }
    None
}

/// The places in a pattern that a path's segments so far can have reached.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Progress<'a> {
    segments: Vec<&'a str>,
    positions: BTreeSet<usize>,
}

impl<'a> Progress<'a> {
    fn start(pattern: &'a str) -> Self {
        Self { segments: pattern.split(':').collect(), positions: BTreeSet::from([0]) }
    }

    fn step(&self, segment: &str) -> Self {
        let mut positions = BTreeSet::new();
        for &at in &self.positions {
            match self.segments.get(at) {
                Some(&"**") => positions.extend([at, at + 1]),
                Some(&expected) if expected == "*" || expected == segment => positions.extend([at + 1]),
                _ => {}
            }
        }
        Self { segments: self.segments.clone(), positions }
    }

    fn is_match(&self) -> bool {
        self.positions.contains(&self.segments.len())
    }

    fn expected_literals(&self) -> Vec<&'a str> {
        let expected = self.positions.iter().filter_map(|&at| self.segments.get(at).copied());
        expected.filter(|segment| is_literal(segment)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_match_whole_segments() {
        for (pattern, path, expected) in [
            ("root:a", "root:a", true),
            ("root:a", "root:ab", false),
            ("root:a", "root:a:b", false),
            ("root:*", "root:a", true),
            ("root:*", "root:a:b", false),
            ("root:**", "root", false),
            ("root:**", "root:a:b", true),
            ("root:**:prod", "root:prod", false),
            ("root:**:prod", "root:prod:a:prod", true),
        ] {
            assert_eq!(matches(pattern, path), expected, "{pattern} {path}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn matching_agrees_with_the_automaton(pattern in r"([ab]|\*|\*\*)(:([ab]|\*|\*\*)){0,4}", path in "[ab](:[ab]){0,6}") {
            let progress = path.split(':').fold(Progress::start(&pattern), |progress, segment| progress.step(segment));
            assert_eq!(matches(&pattern, &path), progress.is_match());
        }
    }

    #[test]
    fn overlap_honours_exceptions() {
        assert_eq!(common_path("root:*:b", "root:a:**", &[]).as_deref(), Some("root:a:b"));
        assert_eq!(common_path("root:*:b", "root:a:**", &["root:a:b"]), None);
        assert_eq!(common_path("root:**", "root:eu:**", &["root:eu:**"]), None);
        assert_eq!(common_path("root:**", "root:**", &["root:*", "root:x:*"]).as_deref(), Some("root:xx:xx"));
        assert_eq!(common_path("root:*", "root:*:*", &[]), None);
    }
}
