//! The config of a history, and what a consumer should see under it, worked out without any of the proxy's code.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::informer::{Informer, Objects};

/// The replicas of widgets, in the order of the config.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub merge: bool,
    pub replicas: Vec<Replica>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Replica {
    pub has_selector: bool,
    from_namespace: Option<&'static str>,
    /// Whether it has `namespaces: [a, b]` while the config has `merge`.
    is_narrowed: bool,
    has_consumer_label: bool,
    /// `keep` never has the cost. This says whether it has the labels.
    keeps_labels: Option<bool>,
}

#[derive(Clone, Copy, Debug)]
pub struct Widget {
    pub spec: u64,
    pub cost: u64,
    /// Whether it has the label that the selectors match.
    pub shared: bool,
    /// The value of the label that `consumerLabel` names.
    pub owner: &'static str,
}

#[derive(Default)]
pub struct Expected {
    pub config: Config,
    /// The provider's widgets and the consumer's own, by `namespace/name`.
    pub provided: BTreeMap<String, Widget>,
    pub own: BTreeMap<String, Widget>,
    pub namespaces: BTreeSet<&'static str>,
    pub had: BTreeSet<&'static str>,
}

impl Config {
    pub fn plain(has_selector: bool) -> Self {
        Self { merge: false, replicas: vec![Replica { has_selector, ..Replica::default() }] }
    }

    /// Changes one key. A consumer with its own type keeps `merge`, since it would have no replica without.
    pub fn edit_view(&mut self, rng: &mut Rng, has_own_type: bool) {
        let index = rng.usize(..self.replicas.len());
        let replica = &mut self.replicas[index];
        match rng.u8(..8) {
            0 => replica.has_selector ^= true,
            1 => replica.from_namespace = [None, Some("a"), Some("never")][rng.usize(..3)],
            2 => replica.is_narrowed ^= true,
            3 => replica.has_consumer_label ^= true,
            4 => replica.keeps_labels = [None, Some(false), Some(true)][rng.usize(..3)],
            5 => self.merge = has_own_type || !self.merge,
            6 if self.replicas.len() > 1 => drop(self.replicas.remove(index)),
            _ if self.replicas.len() < 3 => self.replicas.insert(index, Replica::default()),
            _ => self.replicas.reverse(),
        }
    }

    pub fn specs(&self, cache: bool) -> Value {
        let spec = |(index, replica): (usize, &Replica)| {
            let kept = |labels| {
                [json!([["spec"]]), json!([["spec"], ["metadata", "labels"]])][usize::from(labels)].clone()
            };
            json!({
                "name": format!("r{index}"), "group": "example.io", "resource": "widgets", "cache": cache,
                "source": {"workspace": "root:provider"}, "consumers": {"paths": ["root:consumer"]},
                "merge": self.merge,
                "labelSelector": replica.has_selector.then_some("shared"),
                "fromNamespace": replica.from_namespace,
                "namespaces": (self.merge && replica.is_narrowed).then_some(["a", "b"]),
                "consumerLabel": replica.has_consumer_label.then_some("owner"),
                "keep": replica.keeps_labels.map(kept),
            })
        };
        self.replicas.iter().enumerate().map(spec).collect()
    }
}

impl Widget {
    pub fn object(&self) -> Value {
        let mut labels = json!({"owner": self.owner});
        if self.shared {
            labels["shared"] = "yes".into();
        }
        json!({"metadata": {"labels": labels}, "spec": self.spec, "cost": self.cost})
    }
}

impl Expected {
    pub fn seen_by(&self, informer: &Informer) -> Objects {
        let mut seen = BTreeMap::new();
        // The first replica wins, and an own object wins over all.
        for (index, replica) in self.config.replicas.iter().enumerate().rev() {
            let is_selected = |widget: &Widget| {
                (widget.shared || !replica.has_selector)
                    && (widget.owner == "consumer" || !replica.has_consumer_label)
            };
            for (at, widget) in self.provided.iter().filter(|(_, widget)| is_selected(widget)) {
                let (stored_in, name) = at.split_once('/').unwrap();
                let shows_in = |namespace: &&&str| {
                    stored_in == replica.from_namespace.unwrap_or(namespace)
                        && !(self.config.merge && replica.is_narrowed && **namespace == "c")
                };
                let value =
                    (widget.spec, replica.keeps_labels.is_none().then_some(widget.cost), format!("r{index}"));
                let has_label = widget.shared && replica.keeps_labels != Some(false);
                for namespace in self.namespaces.iter().filter(shows_in) {
                    seen.insert(format!("{namespace}/{name}"), (value.clone(), has_label));
                }
            }
        }
        for (at, widget) in &self.own {
            seen.insert(at.clone(), ((widget.spec, Some(widget.cost), String::new()), widget.shared));
        }
        seen.retain(|at, (_, has_label)| {
            informer.namespace.is_none_or(|only| at.split('/').next() == Some(only))
                && (*has_label || !informer.has_selector)
        });
        seen.into_iter().map(|(at, (value, _))| (at, value)).collect()
    }
}
