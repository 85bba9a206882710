//! Views from a copy: what `merge` adds to a list, and whether `consumerLabel` and `fromNamespace` grow with their use.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{CACHED, Run, Subject, TURNS, replica_path, watches};
use crate::{
    client::Protocol, expect::Expect, load::Plan, objects, origin::Origin, peer::Peer, report::Bound::AtMost,
    watchers::Watchers,
};

const FEW: usize = 10;
const EVENTS_PER_SECOND: u32 = 500;

pub async fn run(run: &mut Run) -> Result<()> {
    merged_list(run).await?;
    consumer_label(run).await?;
    from_namespace(run).await
}

async fn merged_list(run: &mut Run) -> Result<()> {
    const CPU: &str = "CPU ms/list";
    let (origin, count) = (Origin::start(&run.env, FEW)?, run.sizes.objects / 10);
    let widgets =
        |first: usize| objects::sorted((first..first + count).map(|index| objects::widget("shown-0", index)));
    origin.kcp.store(widgets(0));
    origin.kcp.store_own(widgets(count));
    let table = &format!("List of {count} own objects and {count} replicas, HTTP/2");
    let cached = run.env.start(Peer::Cached, &origin).await?;
    let merged = run.env.start(Peer::View("merge: true"), &origin).await?;
    let mut subjects = Vec::new();
    for (name, running, path, count) in [
        ("the own objects, passed", &cached, "/clusters/root:w0/api/v1/secrets".into(), count),
        ("the replicas, from a copy", &cached, replica_path(0, "widgets"), count),
        ("both, merged", &merged, replica_path(0, "widgets"), 2 * count),
    ] {
        let requests = vec![(run.env.request(&path)?, Expect::Shown(count))];
        subjects.push(Subject::new(name, running, Protocol::Http2, 1, requests).await?);
    }
    for _ in 0..run.sizes.rounds as u32 * TURNS {
        for subject in &mut subjects {
            let (_, cpu) = subject.sample(Plan::timed(run.sizes.time / TURNS)).await?;
            cpu.inspect(|cpu| run.report.add(table, subject.name, CPU, cpu * 1e3));
        }
    }
    let [own, replicas, both] = [0, 1, 2].map(|index| run.report.median(table, subjects[index].name, CPU));
    run.report.target(
        "A merged list: CPU ÷ the sum of its two parts",
        both? / (own? + replicas?),
        AtMost(1.5),
    );
    Ok(())
}

/// Each tenant has one object and one watch. All events are for the first tenant.
async fn consumer_label(run: &mut Run) -> Result<()> {
    const TABLE: &str = "Events for one tenant, with consumerLabel";
    const CPU: &str = "CPU µs/event";
    let widget = |tenant: usize| {
        let mut widget = objects::widget("shown-0", tenant);
        widget["metadata"]["labels"]["tenant"] = format!("w{tenant}").into();
        widget
    };
    let mut subjects = Vec::new();
    for tenants in [FEW, run.sizes.event_watchers] {
        let origin = Origin::start(&run.env, tenants)?;
        origin.kcp.store(objects::sorted((0..tenants).map(widget)));
        let running = run.env.start(Peer::View("consumerLabel: tenant"), &origin).await?;
        let mut groups = watches::groups(&running, tenants * watches::PER_CONNECTION, true).await?;
        groups.iter_mut().for_each(|group| group.truncate(1));
        let first = Watchers::open(&running.server, &groups[..1], 1).await?;
        let others = Watchers::open(&running.server, &groups[1..], 8).await?;
        subjects.push((format!("{tenants} tenants"), origin, running, first, others));
    }
    let (count, changed) =
        (((run.sizes.time / TURNS).as_secs_f64() * f64::from(EVENTS_PER_SECOND)) as u32, widget(0));
    for _ in 0..run.sizes.rounds as u32 * TURNS {
        for (row, origin, running, first, others) in &mut subjects {
            let before = running.proxy()?.cpu()?;
            let write = async |mark: Value| {
                origin.kcp.send(changed.clone(), &mark);
                Ok(())
            };
            first.measure_delivery(count, EVENTS_PER_SECOND, write).await?;
            let cpu = (running.proxy()?.cpu()? - before).as_secs_f64();
            ensure!(others.are_idle(), "another tenant's watch got an event, or ended");
            run.report.add(TABLE, row, CPU, cpu * 1e6 / f64::from(count));
            run.report.add(TABLE, row, "watches upstream", origin.kcp.open_watches() as f64);
        }
    }
    let [few, many] = [0, 1].map(|index| run.report.median(TABLE, &subjects[index].0, CPU));
    let (row, origin, ..) = &subjects[1];
    run.report.target(
        format!("consumerLabel, {row}: CPU for an event ÷ that with {FEW}"),
        many? / few?,
        AtMost(1.1),
    );
    let watches = origin.kcp.open_watches() as f64;
    run.report.target(format!("consumerLabel, {row}: watches on the provider"), watches, AtMost(1.0));
    Ok(())
}

/// A consumer lists all its namespaces, and keeps a watch of them open.
async fn from_namespace(run: &mut Run) -> Result<()> {
    const RSS: &str = "RSS MB";
    let table = &format!("{} objects in each namespace, with fromNamespace", objects::PER_NAMESPACE);
    let mut memory = Vec::new();
    for namespaces in [FEW, run.sizes.event_watchers] {
        let origin = Origin::start(&run.env, 1)?;
        let stored =
            objects::sorted((0..objects::PER_NAMESPACE).map(|index| objects::widget("stock", index)));
        let json_mb = (stored.concat().len() * namespaces) as f64 / 1e6;
        origin.kcp.store(stored);
        origin.kcp.set_namespaces(objects::namespaces(namespaces));
        let running = run.env.start(Peer::View("fromNamespace: stock"), &origin).await?;
        let list = (
            run.env.request(&replica_path(0, "widgets"))?,
            Expect::Shown(objects::PER_NAMESPACE * namespaces),
        );
        Subject::new(CACHED, &running, Protocol::Http2, 1, vec![list]).await?;
        let page = running.server.get_json(&run.env.request(&replica_path(0, "widgets?limit=1"))?).await?;
        let from = page["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let watch =
            run.env.request(&replica_path(0, &format!("widgets?watch=true&resourceVersion={from}")))?;
        let mut watchers = Watchers::open(&running.server, &[vec![watch]], 1).await?;
        tokio::time::sleep(run.sizes.time).await;
        ensure!(watchers.are_idle(), "the watch got an event, or ended");
        let (row, rss_mb) = (format!("{namespaces} namespaces"), running.proxy()?.rss_mb()?);
        run.report.add(table, &row, "JSON MB shown", json_mb);
        run.report.add(table, &row, RSS, rss_mb);
        memory.push((row, rss_mb));
    }
    let name = format!("fromNamespace, {}: RSS ÷ that with {FEW}", memory[1].0);
    run.report.target(name, memory[1].1 / memory[0].1, AtMost(1.25));
    Ok(())
}
