//! Long lists. Every proxy passes them through, and vwproxy also filters them as a replica.

use anyhow::Result;

use super::{CACHED, PEAK, REPLICA, Run, Subject, replica_list, replica_path, replica_request};
use crate::{
    client::Protocol, expect::Expect, load::Plan, origin::Origin, peer::Peer, plot::Plot,
    report::Bound::AtMost,
};

const CPU: &str = "CPU ms/list";
const TIME: &str = "ms/list";

pub async fn run(run: &mut Run) -> Result<()> {
    let origin = Origin::start(&run.env, 10)?;
    for protocol in [Protocol::Http1, Protocol::Http2] {
        compare(run, &origin, protocol).await?;
    }
    scale(run, &origin).await
}

async fn compare(run: &mut Run, origin: &Origin, protocol: Protocol) -> Result<()> {
    let count = run.sizes.objects;
    let (sent, query) =
        (bytes::Bytes::from(origin.kcp.list(count).concat()), format!("?labelSelector=count{count}"));
    let table = &format!("List of {:.0} MB, {}", sent.len() as f64 / 1e6, protocol.name());
    origin.kcp.store(origin.kcp.list(count));
    let (all, cached) = (run.env.start_all(origin).await?, run.env.start(Peer::Cached, origin).await?);
    let mut subjects = Vec::new();
    for running in &all {
        let request = run.env.request(&format!("/clusters/root:w0/api/v1/configmaps{query}"))?;
        subjects.push(
            Subject::new(
                running.peer.name(),
                running,
                protocol,
                1,
                vec![(request, Expect::Bytes(sent.clone()))],
            )
            .await?,
        );
        if running.peer == Peer::Vwproxy {
            let request = replica_list(&run.env, running, origin, count).await?;
            subjects.push(Subject::new(REPLICA, running, protocol, 1, vec![request]).await?);
        }
    }
    let request = replica_request(&run.env, &cached, 0, "widgets", &sent).await?;
    subjects.push(Subject::new(CACHED, &cached, protocol, 1, vec![request]).await?);
    for _ in 0..run.sizes.rounds {
        for subject in &mut subjects {
            let (outcome, cpu) = subject.sample(Plan::timed(run.sizes.time / 2)).await?;
            run.report.add(table, subject.name, TIME, 1e3 / outcome.per_second());
            cpu.inspect(|cpu| run.report.add(table, subject.name, CPU, cpu * 1e3));
        }
    }
    let best = run.best(table, CPU, &[Peer::Haproxy, Peer::HaproxyHttp1, Peer::Nginx, Peer::FrontProxy])?;
    let ratio = run.report.median(table, REPLICA, CPU)? / best;
    run.report.target(format!("{table}: CPU to filter ÷ the best peer's to pass"), ratio, AtMost(1.25));
    let ratio = run.report.median(table, CACHED, CPU)? / best;
    run.report.target(format!("{table}: CPU from a copy ÷ the best peer's to pass"), ratio, AtMost(0.5));
    Ok(())
}

async fn scale(run: &mut Run, origin: &Origin) -> Result<()> {
    let (table, running) = ("Filtered list, HTTP/2", run.env.start(Peer::Vwproxy, origin).await?);
    let mut counts = [1, 2, 5, 10].map(|times| times * run.sizes.objects).to_vec();
    counts.extend(Some(run.sizes.huge).filter(|huge| *huge > counts[3]));
    let mut subjects = Vec::new();
    for &count in &counts {
        let request = run.env.request(&replica_path(0, &format!("widgets?labelSelector=count{count}")))?;
        let megabytes = origin.kcp.list(count).iter().map(|piece| piece.len()).sum::<usize>() as f64 / 1e6;
        let subject =
            Subject::new(REPLICA, &running, Protocol::Http2, 1, vec![(request, Expect::Shown(count / 2))])
                .await?;
        subjects.push((format!("{count} objects, {megabytes:.0} MB"), subject));
    }
    for _ in 0..run.sizes.rounds {
        for (row, subject) in &mut subjects {
            let (outcome, cpu) = subject.sample(Plan::timed(run.sizes.time / 4)).await?;
            run.report.add(table, row, TIME, 1e3 / outcome.per_second());
            cpu.inspect(|cpu| run.report.add(table, row, CPU, cpu * 1e3));
        }
    }
    let (longest, peak) = (&subjects[subjects.len() - 1].0, running.proxy()?.peak_rss_mb()?);
    run.report.target(format!("List of {longest}: {PEAK}"), peak, AtMost(64.0));
    let point =
        |(count, (row, _)): (&usize, &(String, _))| Ok((*count as f64, run.report.median(table, row, TIME)?));
    let points = counts.iter().zip(&subjects).take(4).map(point).collect::<Result<Vec<_>>>()?;
    let name = format!("Time for each of {} objects ÷ for each of {}", counts[3], counts[0]);
    run.report.target(name, points[3].1 / points[0].1 / 10.0, AtMost(1.1));
    let lines = vec![(REPLICA.into(), points)];
    run.plots.push(Plot {
        file: "lists.svg",
        title: table.into(),
        x: "objects",
        y: "ms",
        x_label: Plot::integer_label,
        lines,
    });
    Ok(())
}
