//! The model test: runs proxy instances, from `handle` down, between a simulated kcp and simulated informers.
//! Each history is a random sequence of steps. With no sockets and paused time, it takes milliseconds.

mod informer;
mod kcp;

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use informer::{Informer, Objects};
use kcp::{Kcp, Source};
use serde_json::json;
use tokio::time::sleep;

use crate::pipeline::Pipeline;

const HISTORIES: u64 = 2_000;
const STEPS: usize = 48;
const INFORMERS: usize = 3;
/// The last namespace is never created in the consumer.
const NAMESPACES: [&str; 4] = ["a", "b", "c", "never"];

#[test]
fn an_informers_cache_converges_to_a_fresh_list() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (first, count) = (number("VWPROXY_SEED"), number("VWPROXY_HISTORIES"));
    let seeds = first.map_or(0..count.unwrap_or(HISTORIES), |first| first..first + count.unwrap_or(1));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let first_failure = |offset| seeds.clone().skip(offset).step_by(threads).find(|seed| !passes(*seed));
    let failed = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|offset| scope.spawn(move || first_failure(offset))).collect();
        workers.into_iter().filter_map(|worker| worker.join().unwrap()).min()
    });
    if let Some(seed) = failed {
        panic!("history {seed} failed; repeat it with: VWPROXY_SEED={seed} cargo test --lib model");
    }
}

fn passes(seed: u64) -> bool {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    // The proxy draws the jitter of its retries from this generator.
    fastrand::seed(seed);
    let mut trace = Vec::new();
    let outcome =
        catch_unwind(AssertUnwindSafe(|| runtime.block_on(history(Rng::with_seed(seed), &mut trace))));
    outcome.inspect_err(|_| println!("history {seed}:\n{}", trace.join("\n"))).is_ok()
}

#[derive(Debug)]
enum Step {
    /// Writes a widget. `shared` sets the label that the selectors match.
    Write {
        at: String,
        shared: bool,
    },
    Delete {
        at: String,
    },
    ToggleNamespace(&'static str),
    /// An informer reads up to this many events.
    Read(usize),
    /// An informer loses its connection and its unread events, and reconnects to the instance `next`.
    Cut {
        next: usize,
    },
    Restart(usize),
    /// Toggles the replica's label selector. Each instance picks that up at its next restart.
    ToggleSelector,
    Wait(Duration),
    Lag {
        source: bool,
        by: Duration,
    },
    EndWatches {
        source: bool,
    },
    /// Compacts a store. With `watches`, older watches cannot resume either, as after a server restart.
    Compact {
        source: bool,
        watches: bool,
    },
}

impl Step {
    /// Picks a step. With `no_relists`, it picks none that could justify a relist.
    fn random(rng: &mut Rng, no_relists: bool) -> Self {
        let at = format!("{}/w{}", NAMESPACES[rng.usize(..4)], rng.u8(..3));
        match rng.u8(..if no_relists { 26 } else { 30 }) {
            0..7 => Self::Write { at, shared: rng.u8(..4) > 0 },
            7..9 => Self::Delete { at },
            9..13 => Self::ToggleNamespace(NAMESPACES[rng.usize(..3)]),
            13..18 => Self::Read(rng.usize(1..5)),
            18..21 => Self::Cut { next: rng.usize(..2) },
            21 => Self::Restart(rng.usize(..2)),
            22 | 23 => Self::Wait(Duration::from_millis([1, 50, 5_000, 70_000][rng.usize(..4)])),
            24 => Self::Lag { source: rng.bool(), by: Duration::from_millis([0, 20, 400][rng.usize(..3)]) },
            25 => Self::EndWatches { source: rng.bool() },
            26 => Self::ToggleSelector,
            _ => Self::Compact { source: rng.bool(), watches: rng.u8(..3) == 0 },
        }
    }
}

/// The expected state, kept separately from the simulated server.
#[derive(Default)]
struct Expected {
    /// Each object's value, and whether it has the label.
    objects: BTreeMap<String, (u64, bool)>,
    namespaces: BTreeSet<&'static str>,
    had: BTreeSet<&'static str>,
    has_selector: bool,
}

async fn history(mut rng: Rng, trace: &mut Vec<String>) {
    let source = [Source::Workspace, Source::Workspace, Source::Virtual, Source::VirtualWithoutHistory]
        [rng.usize(..4)];
    let no_relists = rng.bool() && source != Source::VirtualWithoutHistory;
    // Each informer, with the index of the instance that it is connected to.
    let mut informers = [(); INFORMERS].map(|()| (Informer::random(&mut rng), 0));
    let kcp = Kcp::new(source);
    let mut model =
        Expected { has_selector: rng.bool() && source == Source::Workspace, ..Expected::default() };
    let indexed = [rng.bool(), rng.bool()];
    let cached = [rng.bool(), rng.bool()];
    let has_selector = model.has_selector;
    trace.push(format!(
        "{source:?}, selector: {has_selector}, indexed: {indexed:?}, cached: {cached:?}, {informers:?}"
    ));
    let start = |index: usize, model: &Expected| {
        (kcp.instance(indexed[index], cached[index], model.has_selector), model.has_selector)
    };
    let mut instances: [(Arc<Pipeline>, bool); 2] = [start(0, &model), start(1, &model)];

    for value in 0..STEPS as u64 {
        let (step, who) = (Step::random(&mut rng, no_relists), rng.usize(..INFORMERS));
        trace.push(format!("{who}: {step:?}"));
        let (informer, current) = &mut informers[who];
        let store = |source| if source { &kcp.source } else { &kcp.shard };
        match step {
            Step::Write { at, shared } => {
                let labels = if shared { json!({"shared": "yes"}) } else { json!({}) };
                kcp.write_widget(&at, Some(json!({"metadata": {"labels": labels}, "spec": value})));
                model.objects.insert(at, (value, shared));
            }
            Step::Delete { at } => {
                kcp.write_widget(&at, None);
                model.objects.remove(&at);
            }
            Step::ToggleNamespace(name) => {
                let exists = !model.namespaces.remove(name) && model.namespaces.insert(name);
                kcp.shard.write("consumer", "namespaces", &format!("/{name}"), exists.then(|| json!({})));
                // Give another workspace the opposite state, to catch a mix-up of workspaces.
                kcp.shard.write("other", "namespaces", &format!("/{name}"), (!exists).then(|| json!({})));
                model.had.insert(name);
            }
            Step::Read(events) => {
                informer.read(&instances[*current].0, events, Duration::from_millis(30), &model.had).await
            }
            Step::Cut { next } => {
                informer.disconnect();
                *current = next;
            }
            Step::Restart(index) => {
                instances[index] = start(index, &model);
                informers
                    .iter_mut()
                    .filter(|(_, at)| *at == index)
                    .for_each(|(informer, _)| informer.disconnect());
            }
            Step::ToggleSelector => model.has_selector ^= source == Source::Workspace,
            Step::Wait(time) => sleep(time).await,
            Step::Lag { source, by } => store(source).state().lag = by,
            Step::EndWatches { source } => store(source).end_watches(),
            Step::Compact { source, watches } => {
                store(source).compact();
                let mut state = store(source).state();
                state.watchable = if watches { state.revision } else { state.watchable };
            }
        }
    }

    for (mut informer, current) in informers {
        let (mut instance, has_selector) = instances[current].clone();
        if has_selector != model.has_selector {
            instance = start(current, &model).0;
            informer.disconnect();
        }
        informer.read(&instance, usize::MAX, Duration::from_secs(20), &model.had).await;
        let visible = model.objects.iter().filter(|(at, (_, shared))| {
            let namespace = at.split('/').next().unwrap();
            model.namespaces.contains(namespace)
                && informer.namespace.is_none_or(|only| only == namespace)
                && (*shared || !model.has_selector && !informer.has_selector)
        });
        let expected: Objects = visible.map(|(at, (value, _))| (at.clone(), *value)).collect();
        assert_eq!(informer.cache, expected, "the cache has diverged");
        assert!(!no_relists || informer.relists == 0, "a reconnect cost a relist");
        informer.list(&instance, &model.had).await;
        assert_eq!(informer.cache, expected, "a fresh list is wrong");
    }
}
