//! Reads `table.txt`. The scenario `cel` and the unit tests of `expression` both run it.

use serde_json::{Value, json};

/// The entries of `variables` that every row may read.
pub const VARIABLES: [(&str, &str); 6] = [
    ("limit", "4 + 4"),
    ("twice", "variables.limit * 2"),
    ("broken", "object.spec.missing + 1"),
    ("pattern", r"'^\\w+$'"),
    ("timeout", "duration(object.spec.timeout)"),
    ("kind", "type(object.spec.n)"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Admit,
    Deny,
    /// The evaluation fails.
    Error,
    /// The policy or the config does not load.
    Refused,
}

/// The request that a row is evaluated for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Write {
    Create,
    Update,
    /// An update of the `status` subresource.
    Status,
    /// A create of a cluster-scoped object.
    Cluster,
}

pub struct Row {
    pub line: usize,
    pub expression: &'static str,
    pub write: Write,
    pub kubernetes: Verdict,
    /// A minor version of Kubernetes, and the verdict of all versions before it.
    pub before: Option<(u32, Verdict)>,
    pub vwproxy: Verdict,
}

/// The `spec` of the object. In an update, the old object has `n: 2`.
pub fn spec() -> Value {
    json!({
        "n": 3, "zero": 0, "negative": -7, "max": i64::MAX, "min": i64::MIN, "half": 0.5, "large": 1234567.891,
        "yes": true, "nothing": null, "empty": "", "text": "hello world", "accent": "héllo", "arabic": "٣",
        "list": [3, 1, 2], "words": ["b", "a", "b"], "mixed": [1, "a", 0.5, null, true], "none": [],
        "nested": [[1], [2, [3]]], "map": {"a": 1, "b": 2}, "dotted": {"app.kubernetes.io/name": "x"},
        "disks": [{"name": "a", "size": 10}, {"name": "b"}], "memory": "1536Mi", "cpu": "500m",
        "timeout": "1h30m", "at": "2024-02-29T23:30:15.123456789-08:00", "pattern": r"^\d+$", "bad": "[",
    })
}

pub fn rows() -> Vec<Row> {
    let (mut rows, mut write, mut before, mut is_extension) = (Vec::new(), Write::Create, None, false);
    let lines = (1..).zip(include_str!("table.txt").lines());
    for (line, text) in lines.filter(|(_, text)| !text.is_empty() && !text.starts_with('#')) {
        let (first, rest) = text.split_once(' ').unwrap();
        if first == "@" {
            (write, before, is_extension) = match rest.split(' ').collect::<Vec<_>>()[..] {
                ["create"] => (Write::Create, None, false),
                ["update"] => (Write::Update, None, false),
                ["status"] => (Write::Status, None, false),
                ["cluster"] => (Write::Cluster, None, false),
                ["extensions"] => (Write::Create, None, true),
                ["before", minor, old] => {
                    (Write::Create, Some((minor[2..].parse().unwrap(), verdict(old))), false)
                }
                _ => panic!("table.txt:{line}: unknown section"),
            };
            continue;
        }
        let (kubernetes, vwproxy) = first.split_once('/').unwrap_or((first, first));
        let (kubernetes, vwproxy) = (verdict(kubernetes), verdict(vwproxy));
        let is_allowed = match is_extension {
            true => kubernetes == Verdict::Refused,
            false => vwproxy == kubernetes || vwproxy == Verdict::Refused,
        };
        assert!(
            is_allowed,
            "table.txt:{line}: vwproxy must give Kubernetes' verdict, or refuse the expression"
        );
        rows.push(Row { line, expression: rest.trim(), write, kubernetes, before, vwproxy });
    }
    let shared = rows.iter().filter(|row| row.vwproxy == row.kubernetes && row.vwproxy != Verdict::Refused);
    assert!(shared.count() >= 150);
    rows
}

fn verdict(word: &str) -> Verdict {
    match word {
        "admit" => Verdict::Admit,
        "deny" => Verdict::Deny,
        "error" => Verdict::Error,
        "refused" => Verdict::Refused,
        _ => panic!("{word} is not a verdict"),
    }
}

impl Row {
    /// Describes the difference if `got` is not `wanted`. `detail` is the message that came with `got`.
    pub fn mismatch(
        &self,
        judge: &str,
        wanted: Verdict,
        (got, detail): &(Verdict, String),
    ) -> Option<String> {
        let Self { line, expression, .. } = self;
        (*got != wanted).then(|| {
            format!("table.txt:{line}: {judge}: {got:?}, not {wanted:?}: {expression}\n    {detail}")
        })
    }
}
