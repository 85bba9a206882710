//! A replica with `cache: true`: what a copy takes in memory, and whether its size slows a list down.

use anyhow::Result;

use super::{CACHED, CPU, Run, Subject, TURNS, replica_request};
use crate::{client::Protocol, load::Plan, objects, origin::Origin, peer::Peer, report::Bound::AtMost};

const TABLE: &str = "List of one namespace of 100 objects, HTTP/2";

pub async fn run(run: &mut Run) -> Result<()> {
    let counts =
        [run.sizes.objects / 10, run.sizes.objects * 10].map(|count| count.max(objects::PER_NAMESPACE));
    let (mut servers, mut subjects, mut memory) = (Vec::new(), Vec::new(), Vec::new());
    for count in counts {
        let (origin, catalog) = (Origin::start(&run.env, 10)?, objects::catalog(count));
        let json_mb = catalog.iter().map(|piece| piece.len()).sum::<usize>() as f64 / 1e6;
        origin.kcp.store(catalog);
        servers.push((run.env.start(Peer::Cached, &origin).await?, origin, json_mb));
    }
    let shown = objects::catalog(objects::PER_NAMESPACE).concat();
    for ((running, _, json_mb), count) in servers.iter().zip(counts) {
        let request = replica_request(&run.env, running, 0, "namespaces/shown-0/widgets", &shown).await?;
        let (row, rss_mb) = (format!("a copy of {count} objects"), running.proxy()?.rss_mb()?);
        run.report.add(TABLE, &row, "JSON MB", *json_mb);
        run.report.add(TABLE, &row, "RSS MB", rss_mb);
        memory.push((rss_mb, *json_mb));
        subjects.push((row, Subject::new(CACHED, running, Protocol::Http2, 16, vec![request]).await?));
    }
    for _ in 0..run.sizes.rounds as u32 * TURNS {
        for (row, subject) in &mut subjects {
            let (_, cpu) = subject.sample(Plan::timed(run.sizes.time / TURNS)).await?;
            cpu.inspect(|cpu| run.report.add(TABLE, row, CPU, cpu * 1e6));
        }
    }
    let [small, large] = [0, 1].map(|index| run.report.median(TABLE, &subjects[index].0, CPU));
    let name = format!("One namespace from a copy of {} objects: CPU ÷ from one of {}", counts[1], counts[0]);
    run.report.target(name, large? / small?, AtMost(1.5));
    let ratio = (memory[1].0 - memory[0].0) / (memory[1].1 - memory[0].1);
    run.report.target("A copy: RSS ÷ its objects' JSON", ratio, AtMost(1.5));
    Ok(())
}
