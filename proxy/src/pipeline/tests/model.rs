//! The model test: runs proxy instances, from `handle` down, between a simulated kcp and simulated informers.
//! Each history is a random sequence of steps. With no sockets and paused time, it takes milliseconds.

mod expected;
mod informer;
mod kcp;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use expected::{Config, Expected, Widget};
use fastrand::Rng;
use informer::Informer;
use kcp::{Kcp, Source};
use serde_json::json;
use tokio::time::sleep;

use crate::pipeline::Pipeline;

const HISTORIES: u64 = 1_000;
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
    /// Writes a widget of the provider, or an own one of the consumer. `None` deletes it.
    Write {
        at: String,
        is_own: bool,
        widget: Option<Widget>,
    },
    ToggleNamespace(&'static str),
    /// An informer reads up to this many events.
    Read(usize),
    /// An informer loses its connection and its unread events, and reconnects to the instance `next`.
    Cut {
        next: usize,
    },
    Restart(usize),
    /// Changes a key of the replicas. Each instance picks that up at its next restart.
    EditConfig,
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
    fn random(rng: &mut Rng, no_relists: bool, cost: u64) -> Self {
        let (at, is_own) = (format!("{}/w{}", NAMESPACES[rng.usize(..4)], rng.u8(..3)), rng.u8(..3) == 0);
        // The spec has few values, so that some writes change only the cost, which `keep` leaves out.
        let widget = Widget {
            spec: rng.u64(..3),
            cost,
            shared: rng.u8(..4) > 0,
            owner: ["consumer", "other"][rng.usize(..2)],
        };
        match rng.u8(..if no_relists { 26 } else { 31 }) {
            0..7 => Self::Write { at, is_own, widget: Some(widget) },
            7..9 => Self::Write { at, is_own, widget: None },
            9..13 => Self::ToggleNamespace(NAMESPACES[rng.usize(..3)]),
            13..18 => Self::Read(rng.usize(1..5)),
            18..21 => Self::Cut { next: rng.usize(..2) },
            21 => Self::Restart(rng.usize(..2)),
            22 | 23 => Self::Wait(Duration::from_millis([1, 50, 5_000, 70_000][rng.usize(..4)])),
            24 => Self::Lag { source: rng.bool(), by: Duration::from_millis([0, 20, 400][rng.usize(..3)]) },
            25 => Self::EndWatches { source: rng.bool() },
            26 | 27 => Self::EditConfig,
            _ => Self::Compact { source: rng.bool(), watches: rng.u8(..3) == 0 },
        }
    }
}

async fn history(mut rng: Rng, trace: &mut Vec<String>) {
    let is_view = rng.bool();
    let source = [Source::Workspace, Source::Workspace, Source::Virtual, Source::VirtualWithoutHistory]
        [rng.usize(..if is_view { 1 } else { 4 })];
    let no_relists = rng.bool() && source != Source::VirtualWithoutHistory;
    // Each informer, with the index of the instance that it is connected to.
    let mut informers = [(); INFORMERS].map(|()| (Informer::random(&mut rng), 0));
    let has_own_type = is_view && rng.bool();
    let kcp = Kcp::new(source, has_own_type);
    let mut config =
        Config { merge: has_own_type, ..Config::plain(rng.bool() && source == Source::Workspace) };
    (0..if is_view { rng.u8(..10) } else { 0 }).for_each(|_| config.edit_view(&mut rng, has_own_type));
    let indexed = [rng.bool(), rng.bool()];
    let cached = [rng.bool(), rng.bool()];
    trace.push(format!(
        "{source:?}, own type: {has_own_type}, {config:?}, indexed: {indexed:?}, cached: {cached:?}, {informers:?}"
    ));
    let mut model = Expected { config, ..Expected::default() };
    let start = |index: usize, model: &Expected| {
        (kcp.instance(indexed[index], cached[index], &model.config), model.config.clone())
    };
    let mut instances: [(Arc<Pipeline>, Config); 2] = [start(0, &model), start(1, &model)];

    for number in 0..STEPS as u64 {
        let (step, who) = (Step::random(&mut rng, no_relists, number), rng.usize(..INFORMERS));
        trace.push(format!("{who}: {step:?}"));
        let (informer, current) = &mut informers[who];
        let store = |source| if source { &kcp.source } else { &kcp.shard };
        match step {
            Step::Write { at, is_own, widget } => {
                let is_own =
                    is_own && has_own_type && model.namespaces.contains(at.split('/').next().unwrap());
                kcp.write_widget(is_own, &at, widget.map(|widget| widget.object()));
                let objects = if is_own { &mut model.own } else { &mut model.provided };
                objects.remove(&at);
                objects.extend(widget.map(|widget| (at, widget)));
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
            Step::EditConfig if is_view => {
                model.config.edit_view(&mut rng, has_own_type);
                trace.push(format!("{:?}", model.config));
            }
            Step::EditConfig => model.config.replicas[0].has_selector ^= source == Source::Workspace,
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
        let (mut instance, config) = instances[current].clone();
        if config != model.config {
            instance = start(current, &model).0;
            informer.disconnect();
        }
        informer.read(&instance, usize::MAX, Duration::from_secs(20), &model.had).await;
        let mut expected = model.seen_by(&informer);
        // kcp's own virtual resources are filtered in place, and get no annotation.
        expected.values_mut().filter(|_| source != Source::Workspace).for_each(|value| value.2.clear());
        assert_eq!(informer.cache, expected, "the cache has diverged");
        assert!(!no_relists || informer.relists == 0, "a reconnect cost a relist");
        informer.list(&instance, &model.had).await;
        assert_eq!(informer.cache, expected, "a fresh list is wrong");
    }
}
