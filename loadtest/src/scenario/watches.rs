//! Many watches: their memory when idle, how fast they reconnect after a restart, and the rate of events that
//! the proxy can deliver to them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use http::Method;
use serde_json::Value;

use super::{CACHED, REPLICA, Run, replica_path};
use crate::{
    client::{Protocol, RequestSpec, Server},
    load::Latency,
    origin::Origin,
    peer::{Peer, Running},
    plot::Plot,
    report::Bound::AtMost,
    watchers::Watchers,
};

pub const PER_CONNECTION: usize = 10;
const EACH: &str = "KB each";
const GROWTH: &str = "MB more at the peak";
const UPSTREAM: &str = "watches upstream";
/// How many connections are opened at once, in the scenarios that do not measure the time to connect.
const CONCURRENT_CONNECTS: usize = 8;
/// The p99 delay at which the watchers count as having fallen behind.
const SATURATED_MS: f64 = 500.0;

pub struct IdleSample {
    pub kb_each: f64,
    upstream_watches: usize,
    /// The number of open watches and the proxy's RSS in MB, at each step of opening them.
    points: Vec<(f64, f64)>,
    /// The origin and the watch requests, for `reconnect` to use again.
    origin: Origin,
    groups: Vec<Vec<RequestSpec>>,
}

/// Watchers of the replica, and the servers behind them.
struct Fanout {
    origin: Origin,
    running: Running,
    watchers: Watchers,
}

pub async fn idle(run: &mut Run) -> Result<()> {
    let (count, mut lines) = (run.sizes.watches, Vec::new());
    let table = &format!("{count} idle watches");
    let subjects = [Peer::Haproxy, Peer::FrontProxy, Peer::Vwproxy].map(|peer| (peer.name(), peer));
    for round in 0..run.sizes.memory_rounds() {
        for (name, peer) in subjects.into_iter().chain([(REPLICA, Peer::Vwproxy)]) {
            let sample = measure_idle(run, peer, name == REPLICA, count).await.context(name)?;
            run.report.add(table, name, EACH, sample.kb_each);
            run.report.add(table, name, UPSTREAM, sample.upstream_watches as f64);
            lines.extend((round == 0).then(|| (name.to_owned(), sample.points)));
            if name == REPLICA {
                reconnect(run, &sample.origin, &sample.groups).await?;
            }
        }
    }
    let many = &format!("{} idle watches", 10 * count);
    let IdleSample { kb_each, upstream_watches, .. } =
        measure_idle(run, Peer::Cached, true, 10 * count).await?;
    run.report.add(many, CACHED, EACH, kb_each);
    run.report.add(many, CACHED, UPSTREAM, upstream_watches as f64);
    run.report.target(
        format!("{many} of a replica: watches on the provider"),
        upstream_watches as f64,
        AtMost(1.0),
    );
    run.report.target(format!("{many} of a replica: {EACH}"), kb_each, AtMost(12.0));
    let ratio = run.report.median(table, "vwproxy", EACH)?
        / run.report.median(table, Peer::FrontProxy.name(), EACH)?;
    run.report.target(format!("{table} that pass: memory ÷ kcp-front-proxy"), ratio, AtMost(0.5));
    run.plots.push(Plot {
        file: "watches.svg",
        title: "Idle watches".into(),
        x: "watches",
        y: "RSS in MB",
        x_label: Plot::integer_label,
        lines,
    });
    Ok(())
}

/// Starts `peer`, opens idle watches through it, measures how much its RSS grew, and stops it.
pub async fn measure_idle(run: &Run, peer: Peer, of_replica: bool, count: usize) -> Result<IdleSample> {
    let origin = Origin::start(&run.env, count / PER_CONNECTION)?;
    let running = run.env.start(peer, &origin).await?;
    let before = running.proxy()?.rss_mb()?;
    let groups = groups(&running, count, of_replica).await?;
    let (mut open, mut points) = (Vec::new(), vec![(0.0, before)]);
    for (index, part) in groups.chunks(groups.len() / 5).enumerate() {
        open.push(Watchers::open(&running.server, part, CONCURRENT_CONNECTS).await?);
        points.push((((index + 1) * count / 5) as f64, running.proxy()?.rss_mb()?));
    }
    let kb_each = (running.proxy()?.rss_mb()? - before) * 1e3 / count as f64;
    let upstream_watches = origin.kcp.open_watches();
    // Sends one event and waits for it on every watch, to check that all the counted watches work.
    for (index, watchers) in open.iter_mut().enumerate() {
        let write = async |mark: Value| {
            if index == 0 {
                origin.kcp.modify(&mark);
            }
            Ok(())
        };
        watchers.measure_delivery(1, 1, write).await?;
    }
    Ok(IdleSample { kb_each, upstream_watches, points, origin, groups })
}

/// Reopens all watches at once on a new instance, with the resource versions that the old instance gave out.
/// A 410 fails the run.
async fn reconnect(run: &mut Run, origin: &Origin, groups: &[Vec<RequestSpec>]) -> Result<()> {
    let running = run.env.start(Peer::Vwproxy, origin).await?;
    let started = Instant::now();
    let mut watchers = Watchers::open(&running.server, groups, groups.len()).await.context("reconnecting")?;
    let seconds = started.elapsed().as_secs_f64();
    send_events(&mut watchers, origin, 1, 1).await.context("after reconnecting")?;
    let mut add =
        |measure, value| run.report.add("They reconnect to a new instance", REPLICA, measure, value);
    add("seconds", seconds);
    add("told to retry", watchers.retries as f64);
    add(UPSTREAM, origin.kcp.open_watches() as f64);
    add(super::PEAK, running.proxy()?.peak_rss_mb()?);
    Ok(())
}

/// Doubles the rate of events until the watchers fall behind.
pub async fn events(run: &mut Run) -> Result<()> {
    let mut fanout = Fanout::open(run, Peer::Vwproxy).await?;
    let table = &format!("Events to {} watchers of a replica", run.sizes.event_watchers);
    for per_second in (0..10).map(|doublings| 10 << doublings) {
        let (delay, cpu) = fanout.measure(4 * run.sizes.time, per_second).await?;
        let mut add =
            |measure, value| run.report.add(table, &format!("{per_second} a second"), measure, value);
        add("CPU µs/delivery", cpu);
        add("p50 ms", delay.ms(0.5));
        add("p99 ms", delay.ms(0.99));
        if delay.ms(0.99) > SATURATED_MS {
            break;
        }
    }
    large_event(run).await
}

/// The CPU microseconds that `peer` takes to deliver one event to one watcher.
pub async fn cpu_per_delivery(run: &Run, peer: Peer, per_second: u32) -> Result<f64> {
    Ok(Fanout::open(run, peer).await?.measure(2 * run.sizes.time, per_second).await?.1)
}

impl Fanout {
    async fn open(run: &Run, peer: Peer) -> Result<Self> {
        let origin = Origin::start(&run.env, run.sizes.event_watchers)?;
        let running = run.env.start(peer, &origin).await?;
        let groups = groups(&running, run.sizes.event_watchers, true).await?;
        let watchers = Watchers::open(&running.server, &groups, CONCURRENT_CONNECTS).await?;
        Ok(Self { origin, running, watchers })
    }

    /// Returns the delays, and the proxy's CPU microseconds for each delivery.
    async fn measure(&mut self, time: Duration, per_second: u32) -> Result<(Latency, f64)> {
        let (count, before) =
            ((time.as_secs_f64() * f64::from(per_second)).ceil() as u32, self.running.proxy()?.cpu()?);
        let delay = send_events(&mut self.watchers, &self.origin, count, per_second).await?;
        let cpu = (self.running.proxy()?.cpu()? - before).as_secs_f64() * 1e6 / delay.count() as f64;
        Ok((delay, cpu))
    }
}

/// Sends one event of 1 MB to watchers that each have a connection with an Ethernet's segment size.
async fn large_event(run: &mut Run) -> Result<()> {
    let count = run.sizes.event_watchers * 3 / 10;
    let table = &format!("An event of 1 MB to {count} watchers");
    let builds =
        [Peer::Vwproxy].into_iter().chain(run.env.binaries.baseline.is_some().then_some(Peer::Baseline));
    for peer in builds {
        let origin = Origin::start(&run.env, count)?;
        let running = run.env.start(peer, &origin).await?;
        let mut groups = groups(&running, count * PER_CONNECTION, true).await?;
        groups.iter_mut().for_each(|group| group.truncate(1));
        let server = Server { max_segment: Some(1460), ..running.server.clone() };
        let mut watchers = Watchers::open(&server, &groups, CONCURRENT_CONNECTS).await?;
        let before = running.proxy()?.rss_mb()?;
        let write = async |mark: Value| {
            origin.kcp.modify_large(&mark, 1_000_000);
            Ok(())
        };
        watchers.measure_delivery(1, 1, write).await?;
        run.report.add(table, peer.name(), GROWTH, running.proxy()?.peak_rss_mb()? - before);
    }
    run.report.target(
        format!("{table}: {GROWTH}"),
        run.report.median(table, "vwproxy", GROWTH)?,
        AtMost(40.0),
    );
    Ok(())
}

pub async fn send_events(
    watchers: &mut Watchers,
    origin: &Origin,
    count: u32,
    per_second: u32,
) -> Result<Latency> {
    tokio::time::sleep(Duration::from_millis(100)).await;
    let write = async |mark: Value| {
        origin.kcp.modify(&mark);
        Ok(())
    };
    watchers.measure_delivery(count, per_second, write).await
}

/// Prepares `count` watch requests, in groups of ten. Each group has its own workspace and token, and half of
/// its watches are limited to one namespace.
pub async fn groups(running: &Running, count: usize, of_replica: bool) -> Result<Vec<Vec<RequestSpec>>> {
    let (mut connection, mut groups) = (running.server.connect(Protocol::Http2).await?, Vec::new());
    for workspace in 0..count / PER_CONNECTION {
        let token = format!("{workspace:064}");
        let path = |scope: &str| match of_replica {
            true => replica_path(workspace, &format!("{scope}widgets")),
            false => format!("/clusters/root:w{workspace}/api/v1/{scope}configmaps"),
        };
        let list =
            connection.json(Method::GET, &RequestSpec::new(&path(""), Some(&token))?, Value::Null).await?;
        let version = list["metadata"]["resourceVersion"].as_str().context("the list has no version")?;
        let watch = |index: usize| {
            let scope = ["", "namespaces/shown-0/"][index % 2];
            RequestSpec::new(&format!("{}?watch=true&resourceVersion={version}", path(scope)), Some(&token))
        };
        groups.push((0..PER_CONNECTION).map(watch).collect::<Result<_>>()?);
    }
    Ok(groups)
}
