//! Compares vwproxy with another build of itself, to show whether a change costs CPU or memory.
//!
//! Every round starts new processes and gives one ratio for each row. The spread of the ratios therefore
//! includes what differs between two processes of one binary, such as their memory layout.

use anyhow::{Context, Result};

use super::{PASSED, Run, Subject, gets::CLIENTS, passed_get, replica_gets, replica_list, sidecar, watches};
use crate::{
    client::Protocol::{self, Http1, Http2},
    load::Plan,
    origin::Origin,
    peer::{Peer, Running},
    report::Bound::AtMost,
};

const TABLE: &str = "Against the baseline";
const RATIO: &str = "vwproxy ÷ baseline";
/// At the first rate, each event is sent alone. At the second, a proxy that falls behind sends several at once.
const EVENT_RATES: [u32; 2] = [20, 160];

#[derive(Clone, Copy)]
enum Read {
    PassedGet,
    ReplicaGet,
    FilteredList,
}

#[derive(Clone, Copy, PartialEq)]
enum Rate {
    /// Each client sends its next request as soon as it has a response.
    Saturated,
    Fixed,
}

const WORKLOADS: [(&str, Read, Protocol, Rate); 7] = [
    ("CPU µs/passed GET, HTTP/1.1", Read::PassedGet, Http1, Rate::Saturated),
    ("CPU µs/passed GET, HTTP/2", Read::PassedGet, Http2, Rate::Saturated),
    ("CPU µs/passed GET, HTTP/2, fixed rate", Read::PassedGet, Http2, Rate::Fixed),
    ("CPU µs/replica GET, HTTP/1.1", Read::ReplicaGet, Http1, Rate::Saturated),
    ("CPU µs/replica GET, HTTP/2", Read::ReplicaGet, Http2, Rate::Saturated),
    ("CPU µs/replica GET, HTTP/2, fixed rate", Read::ReplicaGet, Http2, Rate::Fixed),
    ("CPU µs/filtered list, HTTP/2", Read::FilteredList, Http2, Rate::Saturated),
];

pub async fn run(run: &mut Run) -> Result<()> {
    let origin = Origin::start(&run.env, 10)?;
    for round in 0..run.sizes.rounds {
        let proxies = for_both(round, async |build| run.env.start(build, &origin).await).await?;
        for (row, read, protocol, rate) in WORKLOADS {
            let cpu = cpu_per_request(run, &origin, &proxies, read, protocol, rate).await.context(row)?;
            record(run, round, row, cpu);
        }
    }
    for round in 0..run.sizes.memory_rounds() {
        for (row, of_replica) in [("KB/idle passed watch", false), ("KB/idle replica watch", true)] {
            let measure = async |build| {
                Ok(watches::measure_idle(run, build, of_replica, run.sizes.watches).await?.kb_each)
            };
            let kb_each = for_both(round, measure).await.context(row)?;
            record(run, round, row, kb_each);
        }
        for per_second in EVENT_RATES {
            let measure = async |build| watches::cpu_per_delivery(run, build, per_second).await;
            let cpu = for_both(round, measure).await?;
            record(run, round, &delivery_row(per_second), cpu);
        }
        let idle = for_both(round, async |build| sidecar::measure(run, build, &origin).await).await?;
        record(run, round, "Idle sidecar, RSS MB", idle.each_ref().map(|sample| sample.rss_mb));
        record(
            run,
            round,
            "Idle sidecar, MB not mapped from files",
            idle.map(|sample| sample.anonymous_rss_mb),
        );
    }
    for row in EVENT_RATES.map(delivery_row) {
        let ratio = run.report.median(TABLE, &row, RATIO)?;
        run.report.target(format!("{row} ÷ the baseline's"), ratio, AtMost(0.5));
    }
    Ok(())
}

fn delivery_row(per_second: u32) -> String {
    format!("CPU µs/delivery, {per_second} events a second")
}

/// Sends the same load to both proxies in turns, and returns the mean CPU microseconds per request of each.
async fn cpu_per_request(
    run: &Run,
    origin: &Origin,
    proxies: &[Running; 2],
    read: Read,
    protocol: Protocol,
    rate: Rate,
) -> Result<[f64; 2]> {
    let mut subjects = Vec::new();
    for running in proxies {
        let (clients, requests) = match read {
            Read::PassedGet => (CLIENTS, passed_get(&run.env, origin, PASSED).map(|it| vec![it])),
            Read::ReplicaGet => (CLIENTS, replica_gets(&run.env, running, origin, 1).await),
            Read::FilteredList => {
                (1, replica_list(&run.env, running, origin, run.sizes.objects).await.map(|it| vec![it]))
            }
        };
        let name = running.peer.name();
        subjects.push(Subject::new(name, running, protocol, clients, requests.context(name)?).await?);
    }
    let per_second = (rate == Rate::Fixed).then_some(run.sizes.per_second);
    let plan = Plan { per_second, ..Plan::timed(run.sizes.time / 20) };
    let (turns, mut means) = (run.sizes.baseline_turns, [0.0; 2]);
    for turn in 0..turns {
        // The order alternates, so that a steady drift favours neither build.
        for index in if turn % 2 == 0 { [0, 1] } else { [1, 0] } {
            let (_, cpu) = subjects[index].sample(plan).await?;
            means[index] += cpu.context("there is no proxy")? * 1e6 / f64::from(turns);
        }
    }
    Ok(means)
}

/// Returns the order of the builds in a round, which every pair of values in this file follows. It alternates,
/// so that any advantage of going first shows as noise and not as a difference between the builds.
fn builds(round: usize) -> [Peer; 2] {
    if round.is_multiple_of(2) { [Peer::Baseline, Peer::Vwproxy] } else { [Peer::Vwproxy, Peer::Baseline] }
}

/// Calls `action` for one build and then for the other. An error names the build that failed.
async fn for_both<T>(round: usize, action: impl AsyncFn(Peer) -> Result<T>) -> Result<[T; 2]> {
    let [first, second] = builds(round);
    Ok([action(first).await.context(first.name())?, action(second).await.context(second.name())?])
}

fn record(run: &mut Run, round: usize, row: &str, [first, second]: [f64; 2]) {
    let (baseline, current) =
        if builds(round)[0] == Peer::Baseline { (first, second) } else { (second, first) };
    run.report.add(TABLE, row, "baseline", baseline);
    run.report.add(TABLE, row, "vwproxy", current);
    run.report.add(TABLE, row, RATIO, current / baseline);
}
