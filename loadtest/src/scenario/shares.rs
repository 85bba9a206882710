//! Compares the cost of reading a Share among thousands with that of reading the only one, and counts what the others hold.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::{
    sync::broadcast,
    time::{Instant, sleep},
};

use super::{CPU, PEAK, Run, Subject, TURNS, replica_path};
use crate::{
    client::{Protocol, read_body},
    expect::Expect,
    load::Plan,
    objects,
    origin::{Origin, Shares},
    peer::{Peer, Running},
    report::Bound::AtMost,
};

const TABLE: &str = "GET of a Share's object, HTTP/2";
const CONSUMERS: usize = 10;
const PER_PROVIDER: usize = 10;
const COMPILED: &str = "shares_compiled_total";
const CHANGE_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run(run: &mut Run) -> Result<()> {
    let (mut servers, mut subjects) = (Vec::new(), Vec::new());
    let stored: Vec<_> = (0..objects::PER_NAMESPACE).map(|index| objects::widget("shown-0", index)).collect();
    for (providers, per_provider) in [(1, 1), (run.sizes.workspaces / PER_PROVIDER, PER_PROVIDER)] {
        let origin = Origin::start(&run.env, CONSUMERS)?;
        let (server, events) = (format!("https://127.0.0.1:{}", origin.port), broadcast::Sender::new(1));
        origin.kcp.shares.get_or_init(|| Shares { providers, per_provider, server, events });
        origin.kcp.store(objects::sorted(stored.clone()));
        let row = format!("{} in {providers} providers", providers * per_provider);
        servers.push((row, run.env.start(Peer::Shares, &origin).await?, origin));
    }
    for (row, running, _) in &servers {
        let (mut requests, mut connection) = (Vec::new(), running.server.connect(Protocol::Http2).await?);
        for (index, object) in stored.iter().enumerate() {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            let request = run
                .env
                .request(&replica_path(index % CONSUMERS, &format!("namespaces/shown-0/widgets/{name}")))?;
            let got = read_body(connection.get(&request).await?).await?;
            ensure!(
                serde_json::from_slice::<serde_json::Value>(&got)?["spec"] == object["spec"],
                "{name} is wrong"
            );
            requests.push((request, Expect::Bytes(got)));
        }
        subjects
            .push((row, Subject::new(Peer::Shares.name(), running, Protocol::Http2, 64, requests).await?));
    }
    for _ in 0..run.sizes.rounds * 3 * TURNS as usize {
        for (row, subject) in &mut subjects {
            let (_, cpu) = subject.sample(Plan::timed(run.sizes.time / TURNS)).await?;
            cpu.inspect(|cpu| run.report.add(TABLE, row, CPU, cpu * 1e6));
        }
    }
    for (row, running, origin) in &servers {
        run.report.add(TABLE, row, PEAK, running.proxy()?.peak_rss_mb()?);
        run.report.add(TABLE, row, "copies", running.metric("share_copies").await?);
        run.report.add(TABLE, row, "watches on sources", origin.kcp.open_watches() as f64);
    }

    let ((one, ..), (many, running, origin)) = (&servers[0], &servers[1]);
    let ratio = run.report.median(TABLE, many, CPU)? / run.report.median(TABLE, one, CPU)?;
    run.report.target(format!("Shares, {many}: CPU ÷ that with one"), ratio, AtMost(1.1));
    let (copies, watches) = (running.metric("share_copies").await?, origin.kcp.open_watches());
    ensure!(
        (copies, watches) == (1.0, 1),
        "one Share is read, and there are {copies} copies and {watches} watches"
    );
    let compiled = compiled_for_one_change(running, origin).await?;
    ensure!(compiled == 1.0, "a change to one Share has compiled {compiled}");
    Ok(())
}

async fn compiled_for_one_change(running: &Running, origin: &Origin) -> Result<f64> {
    let (before, started) = (running.metric(COMPILED).await?, Instant::now());
    origin.kcp.shares.get().inspect(|shares| shares.edit());
    while running.metric(COMPILED).await? == before {
        ensure!(started.elapsed() < CHANGE_TIMEOUT, "a change to a Share has had no effect");
        sleep(Duration::from_millis(50)).await;
    }
    sleep(Duration::from_secs(1)).await;
    Ok(running.metric(COMPILED).await? - before)
}
