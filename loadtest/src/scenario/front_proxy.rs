//! kcp-front-proxy, and vwproxy with the same flags. Both check a token, and route GETs over all of a shard's workspaces.

use anyhow::Result;
use tokio::time::sleep;

use super::{CPU, PEAK, Run, Subject, gets, passed_get};
use crate::{
    client::{Protocol, STEP_TIMEOUT},
    origin::{Origin, Shard},
    peer::Peer,
    report::Bound::AtMost,
};

const PEERS: [Peer; 2] = [Peer::AuthenticatingFrontProxy, Peer::DropIn];

pub async fn run(run: &mut Run) -> Result<()> {
    let (origin, workspaces) = (Origin::start(&run.env, 0)?, run.sizes.workspaces);
    origin.kcp.shard.get_or_init(|| Shard { url: format!("https://127.0.0.1:{}", origin.port), workspaces });
    let get = |index| {
        passed_get(
            &run.env,
            &origin,
            &format!("/clusters/root:w{index}/api/v1/namespaces/shown-0/configmaps/one"),
        )
    };
    let (mut all, mut subjects) = (Vec::new(), Vec::new());
    for peer in PEERS {
        all.push(run.env.start(peer, &origin).await?);
    }
    for running in &all {
        // kcp-front-proxy serves before its index is complete, and sends 403 for what it lacks.
        let connect = async || {
            Subject::new(
                running.peer.name(),
                running,
                Protocol::Http2,
                gets::CLIENTS,
                (0..workspaces).map(get).collect::<Result<_>>()?,
            )
            .await
        };
        let started = std::time::Instant::now();
        subjects.push(loop {
            match connect().await {
                Err(_) if running.peer != Peer::DropIn && started.elapsed() < STEP_TIMEOUT => {
                    sleep(STEP_TIMEOUT / 100).await
                }
                connected => break connected?,
            }
        });
    }
    let table = &format!("GET with a token, over {workspaces} workspaces");
    gets::measure(run, table, &mut subjects, run.sizes.per_second / 2).await?;
    for (measure, name, bound) in [(CPU, "CPU", 0.2), (PEAK, "memory", 1.0 / 3.0)] {
        let [theirs, ours] = PEERS.map(|peer| run.report.median(table, peer.name(), measure));
        run.report.target(format!("{table}: {name} ÷ kcp-front-proxy"), ours? / theirs?, AtMost(bound));
    }
    Ok(())
}
