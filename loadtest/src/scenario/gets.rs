//! GETs of one object of 1.4 KB.

use anyhow::Result;

use super::{
    CACHED, CPU, PASSED, PEAK, REPLICA, Run, Subject, TURNS, passed_get, replica_gets, replica_request,
};
use crate::{
    client::Protocol,
    load::{Latency, Plan},
    objects,
    origin::Origin,
    peer::Peer,
    plot::Plot,
    report::Bound::AtMost,
};

pub const CLIENTS: usize = 64;
const PACED_CPU: &str = "CPU µs at the fixed rate";
/// An object of a custom type. kcp could serve such a type as a virtual resource, so vwproxy has to check
/// that it does not.
const CUSTOM: &str = "/clusters/root:w0/apis/other.io/v1/namespaces/shown-0/things/one";

pub async fn run(run: &mut Run) -> Result<()> {
    let origin = Origin::start(&run.env, 10)?;
    origin.kcp.store(origin.kcp.list(run.sizes.objects));
    let stored =
        objects::widget("shown-0", 0)["metadata"]["name"].as_str().map(str::to_owned).unwrap_or_default();
    for protocol in [Protocol::Http1, Protocol::Http2] {
        let table = &format!("GET, {}", protocol.name());
        let (mut all, mut subjects) = (run.env.start_all(&origin).await?, Vec::new());
        for peer in [Peer::NginxCache, Peer::Cached] {
            all.push(run.env.start(peer, &origin).await?);
        }
        let passed = |path| passed_get(&run.env, &origin, path).map(|request| vec![request]);
        for running in &all {
            let rows = match running.peer {
                Peer::Vwproxy => vec![
                    ("vwproxy", passed(PASSED)?),
                    (REPLICA, replica_gets(&run.env, running, &origin, 1).await?),
                    ("vwproxy, custom type", passed(CUSTOM)?),
                ],
                Peer::Cached => {
                    let rest = format!("namespaces/shown-0/widgets/{stored}");
                    vec![(
                        CACHED,
                        vec![replica_request(&run.env, running, 0, &rest, &origin.kcp.object).await?],
                    )]
                }
                peer => vec![(peer.name(), passed(PASSED)?)],
            };
            for (name, requests) in rows {
                subjects.push(Subject::new(name, running, protocol, CLIENTS, requests).await?);
            }
        }
        let latencies = measure(run, table, &mut subjects, run.sizes.per_second).await?;
        set_targets(run, table)?;
        if protocol == Protocol::Http2 {
            let curve = |latency: &Latency| {
                (0..=30)
                    .map(|step| f64::from(step) / 10.0)
                    .map(|x| (x, latency.ms(1.0 - 0.1_f64.powf(x))))
                    .collect()
            };
            let names = subjects.iter().map(|subject| subject.name.to_owned());
            run.plots.push(Plot {
                file: "latency.svg",
                title: format!("{table}, {} a second", run.sizes.per_second),
                x: "percentile",
                y: "ms",
                x_label: |x| format!("{:.1}", 100.0 - 100.0 * 0.1_f64.powf(*x)),
                lines: names.zip(latencies.iter().map(curve)).take(7).collect(),
            });
        }
    }
    Ok(())
}

fn set_targets(run: &mut Run, table: &str) -> Result<()> {
    let peers = [Peer::Haproxy, Peer::HaproxyHttp1, Peer::Nginx];
    let cpu = |name| run.report.median(table, name, CPU);
    let (own, cached, best) = (cpu("vwproxy")?, cpu(CACHED)?, run.best(table, CPU, &peers)?);
    let paced = run.report.median(table, "vwproxy", PACED_CPU)? / run.best(table, PACED_CPU, &peers)?;
    for (name, ratio, bound) in [
        ("CPU ÷ the best of HAProxy and nginx", own / best, 1.0),
        ("the same at the fixed rate", paced, 1.2),
        ("CPU ÷ kcp-front-proxy", own / cpu(Peer::FrontProxy.name())?, 1.0 / 3.0),
        ("an uncached replica's CPU ÷ pass-through", cpu(REPLICA)? / own, 1.25),
        ("a cached replica's CPU ÷ the best peer's to pass", cached / best, 0.7),
        ("a cached replica's CPU ÷ nginx's cache", cached / cpu(Peer::NginxCache.name())?, 1.25),
    ] {
        run.report.target(format!("{table}: {name}"), ratio, AtMost(bound));
    }
    Ok(())
}

/// Measures the subjects in turns, at saturation and at the fixed rate. Returns each one's latencies at the
/// fixed rate.
pub async fn measure(
    run: &mut Run,
    table: &str,
    subjects: &mut [Subject<'_>],
    per_second: u32,
) -> Result<Vec<Latency>> {
    let mut latencies: Vec<Latency> = subjects.iter().map(|_| Latency::default()).collect();
    let plan = Plan::timed(run.sizes.time);
    for _ in 0..run.sizes.rounds {
        for _ in 0..TURNS {
            for subject in subjects.iter_mut() {
                let (outcome, cpu) = subject.sample(Plan::timed(run.sizes.time / TURNS)).await?;
                run.report.add(table, subject.name, "requests/s", outcome.per_second());
                cpu.inspect(|cpu| run.report.add(table, subject.name, CPU, cpu * 1e6));
            }
        }
        for (subject, latency) in subjects.iter_mut().zip(&mut latencies) {
            let (paced, cpu) = subject.sample(Plan { per_second: Some(per_second), ..plan }).await?;
            let mut add = |measure, value| run.report.add(table, subject.name, measure, value);
            add("p50 ms", paced.latency.ms(0.5));
            add("p99 ms", paced.latency.ms(0.99));
            cpu.inspect(|cpu| add(PACED_CPU, cpu * 1e6));
            latency.merge(&paced.latency);
        }
    }
    for subject in subjects {
        if let Some(process) = subject.running.process() {
            run.report.add(table, subject.name, PEAK, process.peak_rss_mb()?);
        }
    }
    Ok(latencies)
}
