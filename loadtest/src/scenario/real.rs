//! GETs and events from a real kcp, which shares all cores with the proxies and the driver.

use anyhow::{Context, Result};
use http::Method;
use serde_json::json;

use super::{PASSED, REPLICA, Run, Subject, gets, replica_path};
use crate::{
    client::{Protocol, read_body},
    expect::Expect,
    kcp::Kcp,
    origin::Origin,
    peer::Peer,
    report::Bound::AtMost,
    watchers::Watchers,
};

const WIDGETS: &str = "namespaces/shown-0/widgets";
const EVENTS_PER_SECOND: u32 = 10;

pub async fn run(run: &mut Run) -> Result<()> {
    let (kcp, stub) = (Kcp::start(&run.env).await?, Origin::start(&run.env, 0)?);
    let (mut all, mut subjects) = (Vec::new(), Vec::new());
    for peer in Peer::ALL {
        all.push(run.env.start_in_front_of(peer, kcp.port, &stub).await?);
    }
    let (direct, vwproxy) = (&all[0], &all[all.len() - 1]);
    let (mut writer, request) = (direct.server.connect(Protocol::Http2).await?, run.env.request(PASSED)?);
    let object = read_body(writer.get(&request).await?).await?;
    for running in &all {
        let requests = vec![(request.clone(), Expect::Bytes(object.clone()))];
        subjects.push(Subject::new(running.peer.name(), running, Protocol::Http2, 16, requests).await?);
    }
    gets::measure(run, "GET from kcp, HTTP/2", &mut subjects, run.sizes.per_second / 10).await?;

    let table =
        &format!("{EVENTS_PER_SECOND} events a second from kcp to {} watchers", run.sizes.event_watchers);
    let source = format!("/clusters/root:provider/apis/example.io/v1/{WIDGETS}");
    let patch = run.env.request(&format!("{source}/one"))?;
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
