//! Counts the requests that kcp gets for tenants who only keep a watch of a replica open.

use anyhow::Result;
use tokio::time::sleep;

use super::{CACHED, Run, watches};
use crate::{origin::Origin, peer::Peer, report::Bound::AtMost, watchers::Watchers};

const TENANTS: usize = 100;

pub async fn run(run: &mut Run) -> Result<()> {
    let origin = Origin::start(&run.env, TENANTS)?;
    let running = run.env.start(Peer::Cached, &origin).await?;
    let mut groups = watches::groups(&running, TENANTS * watches::PER_CONNECTION, true).await?;
    groups.iter_mut().for_each(|group| group.truncate(1));
    let mut watchers = Watchers::open(&running.server, &groups, 8).await?;
    // The proxy reads a new tenant's discovery a few times, until it trusts its watches.
    sleep(run.sizes.time * 35).await;
    let (before, time) = (origin.kcp.requests(), run.sizes.time * 110);
    sleep(time).await;
    let each = (origin.kcp.requests() - before) as f64 / TENANTS as f64 / time.as_secs_f64() * 60.0;
    watches::send_events(&mut watchers, &origin, 1, 1).await?;
    run.report.add(
        &format!("{TENANTS} idle tenants with a watch"),
        CACHED,
        "requests a minute for each",
        each,
    );
    run.report.target("An idle tenant with a watch: requests a minute to kcp", each, AtMost(2.0));
    Ok(())
}
