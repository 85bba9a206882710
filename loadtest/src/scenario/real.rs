//! GETs and events from a real kcp, which shares all cores with the proxies and the driver.

use anyhow::{Context, Result};
use http::Method;
use serde_json::json;

use super::{CACHED, CPU, PASSED, REPLICA, Run, Subject, gets, replica_path, replica_request};
use crate::{
    client::{Protocol, read_body},
    expect::Expect,
    kcp::{Kcp, LISTED},
    load::Plan,
    origin::Origin,
    peer::{Peer, Running},
    report::Bound::{AtLeast, AtMost},
    watchers::Watchers,
};

const WIDGETS: &str = "namespaces/shown-0/widgets";
const EVENTS_PER_SECOND: u32 = 10;

pub async fn run(run: &mut Run) -> Result<()> {
    let (kcp, stub) = (Kcp::start(&run.env).await?, Origin::start(&run.env, 0)?);
    let (mut all, mut subjects) = (Vec::new(), Vec::new());
    for peer in Peer::ALL.into_iter().chain([Peer::AllCores]) {
        all.push(run.env.start_in_front_of(peer, kcp.port, &stub).await?);
    }
    let (direct, vwproxy) = (&all[0], &all[Peer::ALL.len() - 1]);
    let request = run.env.request(PASSED)?;
    let object = read_body(direct.server.connect(Protocol::Http2).await?.get(&request).await?).await?;
    for running in &all {
        let requests = vec![(request.clone(), Expect::Bytes(object.clone()))];
        subjects.push(Subject::new(running.peer.name(), running, Protocol::Http2, 16, requests).await?);
    }
    let table = "GET from kcp, HTTP/2";
    gets::measure(run, table, &mut subjects, run.sizes.per_second / 10).await?;
    let ratio = run.best(table, CPU, &[Peer::AllCores])? / run.best(table, CPU, &[Peer::Haproxy])?;
    run.report.target(format!("{table}: CPU on all cores ÷ HAProxy"), ratio, AtMost(1.25));
    let cached = run.env.start_in_front_of(Peer::Cached, kcp.port, &stub).await?;
    compare_rates(run, [direct, vwproxy, &cached]).await?;

    let table =
        &format!("{EVENTS_PER_SECOND} events a second from kcp to {} watchers", run.sizes.event_watchers);
    let source = format!("/clusters/root:provider/apis/example.io/v1/{WIDGETS}");
    let patch = run.env.request(&format!("{source}/one"))?;
    // Connected only now, since kcp closes a connection that has been idle for 90 s.
    let mut writer = direct.server.connect(Protocol::Http2).await?;
    for _ in 0..run.sizes.rounds {
        for (name, running, path) in
            [("direct", direct, &source), (REPLICA, vwproxy, &replica_path(0, WIDGETS))]
        {
            let list = running.server.get_json(&run.env.request(path)?).await?;
            let version = list["metadata"]["resourceVersion"].as_str().context("the list has no version")?;
            let watch = run.env.request(&format!("{path}?watch=true&resourceVersion={version}"))?;
            let mut watchers =
                Watchers::open(&running.server, &vec![vec![watch; 10]; run.sizes.event_watchers / 10], 8)
                    .await?;
            let write = async |mark| {
                writer.json(Method::PATCH, &patch, json!({"spec": {"mark": mark}})).await.map(drop)
            };
            let count = (5.0 * run.sizes.time.as_secs_f64() * f64::from(EVENTS_PER_SECOND)).ceil() as u32;
            let delay = watchers.measure_delivery(count, EVENTS_PER_SECOND, write).await.context(name)?;
            run.report.add(table, name, "p50 ms", delay.ms(0.5));
            run.report.add(table, name, "p99 ms", delay.ms(0.99));
        }
    }
    let ratio =
        run.report.median(table, REPLICA, "p99 ms")? / run.report.median(table, "direct", "p99 ms")?;
    run.report.target(format!("{table}: p99 delay ÷ direct"), ratio, AtMost(1.0));
    Ok(())
}

/// Reads the provider's objects from kcp itself, and as a replica without and with a copy.
async fn compare_rates(run: &mut Run, [direct, uncached, cached]: [&Running; 3]) -> Result<()> {
    const RATE: &str = "requests/s";
    let reads = [
        ("GET of a widget".into(), format!("{WIDGETS}/one")),
        (format!("List of {LISTED} widgets"), WIDGETS.into()),
    ];
    for (what, rest) in reads {
        let table = &format!("{what} on kcp, HTTP/2");
        let request = run.env.request(&format!("/clusters/root:provider/apis/example.io/v1/{rest}"))?;
        let sent = read_body(direct.server.connect(Protocol::Http2).await?.get(&request).await?).await?;
        // A list's resourceVersion moves with every write on the shard, so its objects are counted instead.
        let expect = |exact| if rest == WIDGETS { Expect::Shown(LISTED) } else { exact };
        let requests = vec![(request, expect(Expect::Bytes(sent.clone())))];
        let mut subjects = vec![Subject::new("direct", direct, Protocol::Http2, 16, requests).await?];
        for (name, running) in [(REPLICA, uncached), (CACHED, cached)] {
            let (request, exact) = replica_request(&run.env, running, 0, &rest, &sent).await?;
            subjects.push(
                Subject::new(name, running, Protocol::Http2, 16, vec![(request, expect(exact))]).await?,
            );
        }
        for _ in 0..run.sizes.rounds {
            for subject in &mut subjects {
                let (outcome, _) = subject.sample(Plan::timed(run.sizes.time)).await?;
                run.report.add(table, subject.name, RATE, outcome.per_second());
            }
        }
        let ratio = run.report.median(table, CACHED, RATE)? / run.report.median(table, "direct", RATE)?;
        run.report.target(format!("{table}: rate from a copy ÷ kcp's own"), ratio, AtLeast(10.0));
    }
    Ok(())
}
