//! GETs of one object of 1.4 KB.

use anyhow::Result;

use super::{CPU, PASSED, PEAK, REPLICA, Run, Subject, TURNS, passed_get, replica_get};
use crate::{
    client::Protocol,
    load::{Latency, Plan},
    origin::Origin,
    peer::Peer,
    plot::Plot,
    report::Bound::AtMost,
};

pub const CLIENTS: usize = 64;
/// An object of a custom type. kcp could serve such a type as a virtual resource, so vwproxy has to check
/// that it does not.
const CUSTOM: &str = "/clusters/root:w0/apis/other.io/v1/namespaces/shown-0/things/one";

pub async fn run(run: &mut Run) -> Result<()> {
    let origin = Origin::start(&run.env, 10)?;
    for (protocol, bound) in [(Protocol::Http1, 1.0), (Protocol::Http2, 1.25)] {
        let table = &format!("GET, {}", protocol.name());
        let (all, mut subjects) = (run.env.start_all(&origin).await?, Vec::new());
        let passed = |path| passed_get(&run.env, &origin, path);
        for running in &all {
            let mut rows = vec![(running.peer.name(), passed(PASSED)?)];
            if running.peer == Peer::Vwproxy {
                rows.push((REPLICA, replica_get(&run.env, running, &origin, 0).await?));
                rows.push(("vwproxy, custom type", passed(CUSTOM)?));
            }
            for (name, request) in rows {
                subjects.push(Subject::new(name, running, protocol, CLIENTS, vec![request]).await?);
            }
        }
        let latencies = measure(run, table, &mut subjects, run.sizes.per_second).await?;

        let [own, replica] = ["vwproxy", REPLICA].map(|name| run.report.median(table, name, CPU));
        let (own, best) = (own?, run.best(table, CPU, &[Peer::Haproxy, Peer::HaproxyHttp1, Peer::Nginx])?);
        let front = run.best(table, CPU, &[Peer::FrontProxy])?;
        run.report.target(format!("{table}: CPU ÷ the best of HAProxy and nginx"), own / best, AtMost(bound));
        run.report.target(format!("{table}: CPU ÷ kcp-front-proxy"), own / front, AtMost(1.0 / 3.0));
        run.report.target(format!("{table}: a replica's CPU ÷ pass-through"), replica? / own, AtMost(1.25));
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
            cpu.inspect(|cpu| add("CPU µs at the fixed rate", cpu * 1e6));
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
