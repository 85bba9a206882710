//! The `compare` command: its options, the sizes of a run, and the code that its scenarios share.

mod baseline;
mod cache;
mod front_proxy;
mod gets;
mod idle;
mod index;
mod lists;
mod real;
mod rewriter;
mod shares;
mod sidecar;
mod views;
mod watches;

use std::{cell::Cell, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    client::{Protocol, RequestSpec, read_body},
    expect::{Expect, is_replica_of},
    load::{Clients, Outcome, Plan},
    origin::Origin,
    peer::{Binaries, Peer, Running, TestEnv},
    plot::Plot,
    process::{CORES, Process},
    report::Report,
};

const PASSED: &str = "/clusters/root:w0/api/v1/namespaces/shown-0/configmaps/one";
const REPLICA: &str = "vwproxy, replica";
const CACHED: &str = "vwproxy, cache";
/// The objects over which GETs of a replica are spread, so that no two in flight can share a request.
const NAMES: usize = 256;
const CPU: &str = "CPU µs/request";
const PEAK: &str = "peak RSS MB";
/// The turns that one round's time is split into. A machine's speed drifts, and short turns spread the drift
/// evenly over the proxies.
const TURNS: u32 = 5;

#[derive(clap::Args)]
#[command(override_usage = "loadtest/run.sh [OPTIONS]")]
pub struct Compare {
    /// Smaller sizes, and neither kcp nor idle unless --only names them: under a minute, once all is built
    #[arg(long, conflicts_with = "check")]
    quick: bool,
    /// Tiny sizes and a debug build, to check that all responses are correct. Prints no figures
    #[arg(long, conflicts_with = "json")]
    check: bool,
    /// Print JSON, with every sample
    #[arg(long)]
    json: bool,
    /// Run only these scenarios
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// Draw the plots of gets, lists and watches in this folder. Otherwise only a full run draws them, in
    /// plots/
    #[arg(long)]
    plots: Option<PathBuf>,
    #[command(flatten)]
    binaries: Binaries,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    Gets,
    Lists,
    Cache,
    Views,
    Rewriter,
    Watches,
    Events,
    Index,
    Shares,
    FrontProxy,
    Idle,
    Sidecar,
    Kcp,
    Baseline,
}

struct Sizes {
    rounds: usize,
    /// How long one sample takes. Scenarios use fractions and multiples of it.
    time: Duration,
    /// Requests a second in the samples at a fixed rate. The slowest peer must be able to sustain it.
    per_second: u32,
    objects: usize,
    /// Objects in the longest list.
    huge: usize,
    workspaces: usize,
    watches: usize,
    /// The number of watches in the scenarios that send events.
    event_watchers: usize,
    /// The turns that each build gets for one row in one round of the `baseline` scenario. A machine's speed
    /// drifts by more than two builds differ, so the turns are many and short, and the drift affects both alike.
    baseline_turns: u32,
}

struct Run {
    env: TestEnv,
    sizes: Sizes,
    report: Report,
    plots: Vec<Plot>,
}

/// One row of a table: a proxy, the requests to send to it, and the clients that send them.
struct Subject<'a> {
    name: &'static str,
    running: &'a Running,
    requests: Vec<(RequestSpec, Expect)>,
    clients: Clients,
}

impl Compare {
    pub async fn run(self) -> Result<()> {
        let ms = Duration::from_millis;
        let sizes = match (self.check, self.quick) {
            (true, _) => Sizes {
                rounds: 1,
                time: ms(50),
                per_second: 100,
                objects: 200,
                huge: 4_000,
                workspaces: 40,
                watches: 100,
                event_watchers: 20,
                baseline_turns: 2,
            },
            (_, true) => Sizes {
                rounds: 3,
                time: ms(150),
                per_second: 2_000,
                objects: 10_000,
                huge: 100_000,
                workspaces: 1_000,
                watches: 2_000,
                event_watchers: 1_000,
                baseline_turns: 24,
            },
            _ => Sizes {
                rounds: 5,
                time: ms(1_000),
                per_second: 2_000,
                objects: 10_000,
                huge: 720_000,
                workspaces: 10_000,
                watches: 10_000,
                event_watchers: 1_000,
                baseline_turns: 24,
            },
        };
        let is_full = !self.check && !self.quick && self.only.is_empty();
        // `--check` prints no ratios, so it may compare a build with itself without being told to.
        let has_baseline = self.binaries.baseline.is_some() || self.check;
        ensure!(
            has_baseline || !self.only.contains(&Scenario::Baseline),
            "--only baseline needs --baseline PATH, the build of vwproxy to compare with"
        );
        let mut run =
            Run { env: TestEnv::new(self.binaries)?, sizes, report: Report::default(), plots: Vec::new() };
        let mut outcome = Ok(());
        for scenario in Scenario::value_variants() {
            let by_default = match scenario {
                Scenario::Kcp | Scenario::Idle => !self.quick,
                Scenario::Baseline => has_baseline,
                _ => true,
            };
            if (by_default && self.only.is_empty()) || self.only.contains(scenario) {
                let name =
                    scenario.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
                eprintln!("running {name}");
                // The figures of the other scenarios are still worth printing.
                outcome = outcome.and(scenario.run(&mut run).await.context(name));
            }
        }
        match (self.check, self.json) {
            (true, _) if outcome.is_err() => {}
            (true, _) => println!("ok: every answer was right"),
            (_, true) => println!("{:#}", run.report.json(&machine())),
            _ => print!(
                "{}. Medians over {} rounds, ± half the samples' range.\n\n{}",
                machine(),
                run.sizes.rounds,
                run.report.tables()
            ),
        }
        let kept = self.plots.or(is_full.then(|| "plots".into()));
        if let Some(folder) = kept.clone().or(self.check.then(|| run.env.path("plots"))) {
            std::fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
            run.plots.iter().try_for_each(|plot| plot.draw(&folder))?;
            kept.inspect(|_| eprintln!("plots in {}: {}", folder.display(), run.plots.len()));
        }
        outcome
    }
}

impl Scenario {
    async fn run(self, run: &mut Run) -> Result<()> {
        match self {
            Self::Gets => gets::run(run).await,
            Self::Lists => lists::run(run).await,
            Self::Cache => cache::run(run).await,
            Self::Views => views::run(run).await,
            Self::Idle => idle::run(run).await,
            Self::Rewriter => rewriter::run(run),
            Self::Watches => watches::idle(run).await,
            Self::Events => watches::events(run).await,
            Self::Index => index::run(run).await,
            Self::Shares => shares::run(run).await,
            Self::FrontProxy => front_proxy::run(run).await,
            Self::Sidecar => sidecar::run(run).await,
            Self::Kcp => real::run(run).await,
            Self::Baseline => baseline::run(run).await,
        }
    }
}

impl Run {
    /// Returns the lowest median of `measure` among `peers`.
    fn best(&self, table: &str, measure: &str, peers: &[Peer]) -> Result<f64> {
        peers
            .iter()
            .try_fold(f64::MAX, |best, peer| Ok(best.min(self.report.median(table, peer.name(), measure)?)))
    }
}

impl Sizes {
    /// The rounds of a measurement of memory. It varies less than CPU time, so it needs fewer.
    fn memory_rounds(&self) -> usize {
        self.rounds.saturating_sub(2).max(1)
    }
}

impl<'a> Subject<'a> {
    /// Connects the clients, and sends every request at least once to warm the proxy's caches. On HTTP/2, 16
    /// clients share a connection.
    async fn new(
        name: &'static str,
        running: &'a Running,
        protocol: Protocol,
        clients: usize,
        requests: Vec<(RequestSpec, Expect)>,
    ) -> Result<Self> {
        let warm_up = Plan::counted(requests.len().max(2 * clients));
        let mut subject = Self {
            name,
            running,
            requests,
            clients: Clients::connect(&running.server, protocol, clients, 16).await?,
        };
        subject.sample(warm_up).await?;
        Ok(subject)
    }

    /// Runs `plan`. Returns its outcome and, if there is a proxy, the proxy's CPU seconds per request.
    async fn sample(&mut self, plan: Plan) -> Result<(Outcome, Option<f64>)> {
        let cpu = || self.running.process().map(Process::cpu).transpose();
        let before = cpu()?;
        let outcome = self.clients.run(&self.requests, plan, &Cell::default()).await.context(self.name)?;
        let used = cpu()?.zip(before).map(|(after, before)| after.saturating_sub(before).as_secs_f64());
        let each = used.map(|used| used / outcome.latency.count() as f64);
        Ok((outcome, each))
    }
}

/// Prepares a GET of one object that the proxy passes through unchanged.
fn passed_get(env: &TestEnv, origin: &Origin, path: &str) -> Result<(RequestSpec, Expect)> {
    Ok((env.request(path)?, Expect::Bytes(origin.kcp.object.clone())))
}

/// Prepares GETs of the replica's objects, under at least `NAMES` names in all, from this many workspaces.
async fn replica_gets(
    env: &TestEnv,
    running: &Running,
    origin: &Origin,
    workspaces: usize,
) -> Result<Vec<(RequestSpec, Expect)>> {
    let mut requests = Vec::new();
    for index in 0..workspaces.max(NAMES) {
        let rest = format!("namespaces/shown-0/widgets/one{}", index % NAMES);
        requests.push(replica_request(env, running, index % workspaces, &rest, &origin.kcp.object).await?);
    }
    Ok(requests)
}

/// Prepares a list of the replica. The origin sends `count` objects, and the proxy filters out half of them.
async fn replica_list(
    env: &TestEnv,
    running: &Running,
    origin: &Origin,
    count: usize,
) -> Result<(RequestSpec, Expect)> {
    let rest = format!("widgets?labelSelector=count{count}");
    replica_request(env, running, 0, &rest, &origin.kcp.list(count).concat()).await
}

fn replica_path(workspace: usize, rest: &str) -> String {
    format!("/clusters/root:w{workspace}/apis/example.io/v1/{rest}")
}

/// Prepares a read of the replica. The first response is checked against `sent`, the origin's body. Later
/// responses only have to equal the first byte for byte, which is cheap enough to check under load.
async fn replica_request(
    env: &TestEnv,
    running: &Running,
    workspace: usize,
    rest: &str,
    sent: &[u8],
) -> Result<(RequestSpec, Expect)> {
    let request = env.request(&replica_path(workspace, rest))?;
    let got = read_body(running.server.connect(Protocol::Http2).await?.get(&request).await?).await?;
    is_replica_of(&got, sent, &format!("w{workspace}"))?;
    Ok((request, Expect::Bytes(got)))
}

fn machine() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!("{} cores of {}", CORES.len(), model.map_or(std::env::consts::ARCH, |(_, model)| model))
}
