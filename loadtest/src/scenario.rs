//! The comparison: its sizes, and what its scenarios share.

mod baseline;
mod gets;
mod index;
mod lists;
mod real;
mod rewriter;
mod sidecar;
mod watches;

use std::{cell::Cell, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::{
    client::{Call, Protocol, whole},
    expect::{Expect, is_replica_of},
    load::{Clients, Outcome, Plan},
    origin::Origin,
    peer::{Binaries, Lab, Peer, Running},
    plot::Plot,
    process::{CORES, Process},
    report::Report,
};

const PASSED: &str = "/clusters/root:w0/api/v1/namespaces/shown-0/configmaps/one";
const REPLICA: &str = "vwproxy, replica";
const CPU: &str = "CPU µs/request";
const PEAK: &str = "peak RSS MB";
/// Into which a sample's time is cut. A machine's speed drifts, and short turns spread that evenly.
const TURNS: u32 = 5;

#[derive(clap::Args)]
#[command(override_usage = "loadtest/run.sh [OPTIONS]")]
pub struct Compare {
    /// Smaller sizes, and no real kcp unless --only names it: under a minute, once all is built
    #[arg(long, conflicts_with = "check")]
    quick: bool,
    /// Tiny sizes and a debug build, to see that all answers are right. Prints no figures
    #[arg(long, conflicts_with = "json")]
    check: bool,
    /// Print JSON, with every sample
    #[arg(long)]
    json: bool,
    /// Run only these scenarios
    #[arg(long, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// Draw the plots of gets, lists and watches here. Without it, only a full run draws them, in plots/
    #[arg(long)]
    plots: Option<PathBuf>,
    #[command(flatten)]
    binaries: Binaries,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    Gets,
    Lists,
    Rewriter,
    Watches,
    Events,
    Index,
    Sidecar,
    Kcp,
    Baseline,
}

struct Sizes {
    rounds: usize,
    /// Of one sample.
    time: Duration,
    /// The fixed rate, which the slowest peer has to sustain.
    per_second: u32,
    objects: usize,
    /// Objects in the longest list.
    huge: usize,
    workspaces: usize,
    watches: usize,
    /// Watchers of a stream of events.
    audience: usize,
}

struct Run {
    lab: Lab,
    sizes: Sizes,
    report: Report,
    plots: Vec<Plot>,
}

/// A row of a table: what is asked of which proxy.
struct Subject<'a> {
    name: &'static str,
    running: &'a Running,
    calls: Vec<(Call, Expect)>,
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
                audience: 20,
            },
            (_, true) => Sizes {
                rounds: 3,
                time: ms(150),
                per_second: 2_000,
                objects: 10_000,
                huge: 100_000,
                workspaces: 1_000,
                watches: 2_000,
                audience: 1_000,
            },
            _ => Sizes {
                rounds: 5,
                time: ms(1_000),
                per_second: 2_000,
                objects: 10_000,
                huge: 720_000,
                workspaces: 10_000,
                watches: 10_000,
                audience: 1_000,
            },
        };
        let is_full = !self.check && !self.quick && self.only.is_empty();
        let has_baseline = self.binaries.baseline.is_some();
        let mut run =
            Run { lab: Lab::new(self.binaries)?, sizes, report: Report::default(), plots: Vec::new() };
        for scenario in Scenario::value_variants() {
            let by_default = match scenario {
                Scenario::Kcp => !self.quick,
                Scenario::Baseline => has_baseline || self.check,
                _ => true,
            };
            if (by_default && self.only.is_empty()) || self.only.contains(scenario) {
                let name = format!("{scenario:?}").to_lowercase();
                eprintln!("running {name}");
                scenario.run(&mut run).await.context(name)?;
            }
        }
        match (self.check, self.json) {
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
        if let Some(folder) = kept.clone().or(self.check.then(|| run.lab.path("plots"))) {
            std::fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
            run.plots.iter().try_for_each(|plot| plot.draw(&folder))?;
            kept.inspect(|_| eprintln!("plots in {}: {}", folder.display(), run.plots.len()));
        }
        Ok(())
    }
}

impl Scenario {
    async fn run(self, run: &mut Run) -> Result<()> {
        match self {
            Self::Gets => gets::run(run).await,
            Self::Lists => lists::run(run).await,
            Self::Rewriter => rewriter::run(run),
            Self::Watches => watches::idle(run).await,
            Self::Events => watches::busy(run).await,
            Self::Index => index::run(run).await,
            Self::Sidecar => sidecar::run(run).await,
            Self::Kcp => real::run(run).await,
            Self::Baseline => baseline::run(run).await,
        }
    }
}

impl Run {
    /// The least CPU time of the named peers.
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
    /// On HTTP/2, 16 clients share a connection. Each call is made once, so that caches are warm.
    async fn new(
        name: &'static str,
        running: &'a Running,
        protocol: Protocol,
        clients: usize,
        calls: Vec<(Call, Expect)>,
    ) -> Result<Self> {
        let warm_up = Plan::counted(calls.len().max(2 * clients));
        let mut subject = Self {
            name,
            running,
            calls,
            clients: Clients::connect(&running.server, protocol, clients, 16).await?,
        };
        subject.sample(warm_up).await?;
        Ok(subject)
    }

    /// Also gives the proxy's CPU seconds for each request, if there is a proxy.
    async fn sample(&mut self, plan: Plan) -> Result<(Outcome, Option<f64>)> {
        let cpu = || self.running.process().map(Process::cpu).transpose();
        let before = cpu()?;
        let outcome = self.clients.run(&self.calls, plan, &Cell::default()).await.context(self.name)?;
        let used = cpu()?.zip(before).map(|(after, before)| after.saturating_sub(before).as_secs_f64());
        let each = used.map(|used| used / outcome.latency.count() as f64);
        Ok((outcome, each))
    }
}

/// Prepares a GET of one object that the proxy passes through unchanged.
fn passed_get(lab: &Lab, origin: &Origin, path: &str) -> Result<(Call, Expect)> {
    Ok((lab.call(path)?, Expect::Bytes(origin.canned.object.clone())))
}

/// Prepares a GET of one object of the replica.
async fn replica_get(
    lab: &Lab,
    running: &Running,
    origin: &Origin,
    workspace: usize,
) -> Result<(Call, Expect)> {
    replica_call(lab, running, workspace, "namespaces/shown-0/widgets/one", &origin.canned.object).await
}

/// Prepares a list of the replica. The origin sends `count` objects, and the proxy filters out half of them.
async fn replica_list(lab: &Lab, running: &Running, origin: &Origin, count: usize) -> Result<(Call, Expect)> {
    let rest = format!("widgets?labelSelector=count{count}");
    replica_call(lab, running, 0, &rest, &origin.canned.list(count).concat()).await
}

fn replica_path(workspace: usize, rest: &str) -> String {
    format!("/clusters/root:w{workspace}/apis/example.io/v1/{rest}")
}

/// A read of the replica, held to its first answer, which is in turn held to what the origin `sent`.
async fn replica_call(
    lab: &Lab,
    running: &Running,
    workspace: usize,
    rest: &str,
    sent: &[u8],
) -> Result<(Call, Expect)> {
    let call = lab.call(&replica_path(workspace, rest))?;
    let got = whole(running.server.connect(Protocol::Http2).await?.get(&call).await?).await?;
    is_replica_of(&got, sent, &format!("w{workspace}"))?;
    Ok((call, Expect::Bytes(got)))
}

fn machine() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!("{} cores of {}", CORES.len(), model.map_or(std::env::consts::ARCH, |(_, model)| model))
}
