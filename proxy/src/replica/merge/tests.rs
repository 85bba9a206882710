//! Drives the merge with random histories and cuts, as a watch would.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;

const NAMESPACES: [&str; 3] = ["a", "b", "c"];

type Key = (&'static str, u8);
/// Each object's revision.
type Objects = BTreeMap<Key, u64>;

#[derive(Clone, Debug)]
enum Step {
    Write(Key),
    Delete(Key),
    ToggleNamespace(&'static str),
    /// The client reads this many events, and then reconnects.
    Watch {
        events: usize,
        namespaces_first: bool,
    },
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let namespace = || proptest::sample::select(&NAMESPACES[..]);
    let step = prop_oneof![
        3 => (namespace(), 0..3_u8).prop_map(Step::Write),
        1 => (namespace(), 0..3_u8).prop_map(Step::Delete),
        2 => namespace().prop_map(Step::ToggleNamespace),
        2 => (0..5_usize, any::<bool>()).prop_map(|(events, namespaces_first)| Step::Watch { events, namespaces_first }),
    ];
    proptest::collection::vec(step, 0..40)
}

/// Both histories, indexed by revision, and one informer.
struct World {
    objects: Vec<Objects>,
    namespaces: Vec<Snapshot>,
    scope: Scope,
    cache: Objects,
    cursor: Cursor,
}

impl World {
    fn today(&self) -> View {
        View { seal: 7, scope: self.scope.clone(), namespaces: self.namespaces.last().unwrap().clone() }
    }

    fn fresh_list(&self) -> Objects {
        let view = self.today();
        self.objects.last().unwrap().clone().into_iter().filter(|(key, _)| view.shows(Some(key.0))).collect()
    }

    fn relist(&mut self) {
        self.cache = self.fresh_list();
        self.cursor = self.today().cursor(self.objects.len() as u64 - 1);
    }

    /// Every event from the client's cursor to now, or `None` for a 410.
    fn events(&self, namespaces_first: bool) -> Option<Vec<Emit<(Key, u64)>>> {
        let today = self.today();
        let then = today.with(self.namespaces[self.cursor.namespaces as usize].clone());
        let view = [today.clone(), then].into_iter().find(|view| view.issued(self.cursor))?;
        let mut merge = Merge { view, source: self.cursor.source };
        let mut events = Vec::new();
        for namespaces_turn in [namespaces_first, !namespaces_first] {
            if !namespaces_turn {
                for revision in merge.source as usize + 1..self.objects.len() {
                    let (before, after) = (&self.objects[revision - 1], &self.objects[revision]);
                    let cursor = merge.advance(revision as u64);
                    let changed =
                        before.keys().chain(after.keys()).find(|key| before.get(key) != after.get(key));
                    if let Some(key) = changed.filter(|key| merge.view.shows(Some(key.0))) {
                        let kind =
                            if after.contains_key(key) { EventType::Modified } else { EventType::Deleted };
                        events.push(Emit { kind, item: (*key, revision as u64), cursor });
                    }
                }
            } else if let Some(mut batch) = merge.observe(today.namespaces.clone()) {
                let changed = batch.namespaces();
                for (key, revision) in &self.objects[merge.source as usize] {
                    if changed.iter().any(|name| name == key.0) {
                        events.extend(batch.push(Some(key.0), *revision, (*key, *revision)));
                    }
                }
                let last;
                (merge, last) = batch.finish(merge.source);
                events.extend(last);
            }
        }
        Some(events)
    }

    fn watch(&mut self, limit: usize, namespaces_first: bool) {
        let Some(events) = self.events(namespaces_first) else {
            assert!(self.cursor.interim, "only a cut inside a batch may cost a relist");
            return self.relist();
        };
        for Emit { kind, item: (key, revision), cursor } in events.into_iter().take(limit) {
            assert!(cursor > self.cursor, "cursors must grow");
            assert!(self.namespaces.iter().any(|snapshot| snapshot.contains(key.0)), "never had {key:?}");
            match kind {
                EventType::Deleted => assert!(self.cache.remove(&key).is_some()),
                _ => drop(self.cache.insert(key, revision)),
            }
            self.cursor = Cursor::parse(&cursor.to_string()).unwrap();
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_cache_converges_to_a_fresh_list(steps in steps(), one_namespace in any::<bool>()) {
        let scope = if one_namespace { Scope::Namespace("a".into()) } else { Scope::AllNamespaces };
        let cursor = Cursor { source: 0, namespaces: 0, interim: true, digest: 0 };
        let mut world = World { objects: vec![Objects::new(); 2], namespaces: vec![Snapshot::default()], scope, cache: Objects::new(), cursor };
        world.relist();
        for step in steps {
            let mut objects = world.objects.last().unwrap().clone();
            match step {
                Step::Write(key) => drop(objects.insert(key, world.objects.len() as u64)),
                Step::Delete(key) => drop(objects.remove(&key)),
                Step::ToggleNamespace(name) => {
                    let mut next = world.today().namespaces;
                    if next.contains(name) { next.remove(name) } else { next.insert(name) }
                    next.revision += 1;
                    world.namespaces.push(next);
                    continue;
                }
                Step::Watch { events, namespaces_first } => {
                    world.watch(events, namespaces_first);
                    continue;
                }
            }
            world.objects.push(objects);
        }
        world.watch(usize::MAX, true);
        prop_assert_eq!(&world.cache, &world.fresh_list());
    }
}
