//! Workspace path patterns: `*` is one segment, `**` is one or more.

use std::collections::{BTreeMap, HashSet, VecDeque};

use crate::api::names::is_dns_label;

/// How many search states `common_path` visits before it gives up.
const SEARCH_LIMIT: usize = 100_000;

#[cfg(test)]
thread_local! {
    /// Counts the steps of matching and of the conflict search, so that tests can bound them.
    pub static WORK: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

pub fn is_pattern(text: &str) -> bool {
    text.split(':').all(|segment| matches!(segment, "*" | "**") || is_dns_label(segment))
}

pub fn is_literal(pattern: &str) -> bool {
    !pattern.contains('*')
}

pub fn matches(pattern: &str, path: &str) -> bool {
    #[cfg(test)]
    WORK.with(|work| work.update(|count| count + 1));
    let (mut pattern, mut path) = (pattern.split(':'), path.split(':'));
    // Where to resume if the latest ** has to match one more segment.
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

/// A trie of patterns by segment. Matching a path visits only the patterns that match its start.
pub struct PatternSet(Vec<Node>);

#[derive(Default)]
struct Node {
    children: BTreeMap<String, usize>,
    /// The node's segment is `**`.
    repeats: bool,
    ends_pattern: bool,
}

impl PatternSet {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut nodes = vec![Node::default()];
        for pattern in patterns {
            let mut at = 0;
            for segment in pattern.as_ref().split(':') {
                let new = nodes.len();
                at = *nodes[at].children.entry(segment.to_owned()).or_insert(new);
                if at == new {
                    nodes.push(Node { repeats: segment == "**", ..Node::default() });
                }
            }
            nodes[at].ends_pattern = true;
        }
        Self(nodes)
    }

    pub fn matches(&self, path: &str) -> bool {
        self.is_match(&path.split(':').fold(vec![0], |nodes, segment| self.step(&nodes, segment)))
    }

    /// The nodes that `segment` leads to from `nodes`, in order.
    fn step(&self, nodes: &[usize], segment: &str) -> Vec<usize> {
        #[cfg(test)]
        WORK.with(|work| work.update(|count| count + nodes.len()));
        let mut next = Vec::new();
        for &at in nodes {
            next.extend([segment, "*", "**"].iter().filter_map(|key| self.0[at].children.get(*key)));
            next.extend(self.0[at].repeats.then_some(at));
        }
        next.sort_unstable();
        next.dedup();
        next
    }

    fn is_match(&self, nodes: &[usize]) -> bool {
        nodes.iter().any(|&at| self.0[at].ends_pattern)
    }
}

/// A shortest path that both patterns match and no exception does.
///
/// Where both patterns have a wildcard, a segment that no exception names is the likeliest to escape them.
/// So the search tries only that, written as `*`, and its cost does not grow with the exceptions.
pub fn common_path(a: &str, b: &str, except: [&PatternSet; 2]) -> Option<String> {
    let is_allowed = |path: &str| !except.iter().any(|set| set.matches(path));
    if let Some((path, other)) = [(a, b), (b, a)].into_iter().find(|(path, _)| is_literal(path)) {
        return (matches(other, path) && is_allowed(path)).then(|| path.to_owned());
    }
    let [a, b] = [a, b].map(|pattern| pattern.split(':').collect::<Vec<_>>());
    let mut seen = HashSet::new();
    let mut queue = VecDeque::from([(0, 0, [vec![0], vec![0]], Vec::<&str>::new())]);
    while let Some((in_a, in_b, nodes, path)) = queue.pop_front() {
        let segment = match (a.get(in_a), b.get(in_b)) {
            (None, None) if !except.iter().zip(&nodes).any(|(set, nodes)| set.is_match(nodes)) => {
                let mut examples = (1..).map(|length| path.join(":").replace('*', &"x".repeat(length)));
                return examples.find(|path| is_allowed(path));
            }
            (Some(&a), Some(&b)) if a == b || !is_literal(a) || !is_literal(b) => {
                [a, b].into_iter().find(|segment| is_literal(segment)).unwrap_or("*")
            }
            _ => continue,
        };
        let nodes = [0, 1].map(|side| except[side].step(&nodes[side], segment));
        let next = |pattern: &[&str], at: usize| at + usize::from(pattern[at] != "**")..=at + 1;
        for (in_a, in_b) in next(&a, in_a).flat_map(|in_a| next(&b, in_b).map(move |in_b| (in_a, in_b))) {
            if seen.len() < SEARCH_LIMIT && seen.insert((in_a, in_b, nodes.clone())) {
                queue.push_back((in_a, in_b, nodes.clone(), [path.as_slice(), &[segment]].concat()));
            }
        }
    }
    None
}
