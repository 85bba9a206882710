//! Compares the cost of a replica GET when the proxy indexes many workspaces with the cost when it indexes
//! ten.

use anyhow::Result;

use super::{CPU, PEAK, REPLICA, Run, Subject, TURNS, replica_gets};
use crate::{client::Protocol, load::Plan, origin::Origin, peer::Peer, report::Bound::AtMost};

const TABLE: &str = "GET of a replica, HTTP/2";
const FEW: usize = 10;

pub async fn run(run: &mut Run) -> Result<()> {
    let many = run.sizes.workspaces;
    let shapes = [(FEW, FEW), (many, FEW), (many, many)];
    let (mut servers, mut subjects) = (Vec::new(), Vec::new());
    for (indexed, _) in shapes {
        let origin = Origin::start(&run.env, indexed)?;
        servers.push((run.env.start(Peer::Vwproxy, &origin).await?, origin));
    }
    for ((running, origin), (indexed, used)) in servers.iter().zip(shapes) {
        let requests = replica_gets(&run.env, running, origin, used).await?;
        let subject = Subject::new(REPLICA, running, Protocol::Http2, 64, requests).await?;
        subjects.push((format!("{indexed} workspaces, {used} in use"), subject));
    }
    let (short, long) = (run.sizes.time / TURNS, 3 * run.sizes.time);
    for _ in 0..run.sizes.rounds {
        // The subject that uses all workspaces gets one long turn, so that its sample includes renewing the
        // access reviews and discovery results that have expired.
        let turns = (0..3 * TURNS).flat_map(|_| [(0, short), (1, short)]).chain([(2, long)]);
        for (index, time) in turns {
            let (row, subject) = &mut subjects[index];
            let (_, cpu) = subject.sample(Plan::timed(time)).await?;
            cpu.inspect(|cpu| run.report.add(TABLE, row, CPU, cpu * 1e6));
        }
    }
    for (index, (row, subject)) in subjects.iter().enumerate() {
        let peak = subject.running.proxy()?.peak_rss_mb()?;
        run.report.add(TABLE, row, PEAK, peak);
        if index > 0 {
            let ratio =
                run.report.median(TABLE, row, CPU)? / run.report.median(TABLE, &subjects[0].0, CPU)?;
            run.report.target(format!("{row}: {PEAK}"), peak, AtMost(64.0));
            run.report.target(format!("{row}: CPU ÷ that with {FEW}"), ratio, AtMost(1.1));
        }
    }
    Ok(())
}
