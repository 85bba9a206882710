//! The startup time and memory of an idle sidecar.

use std::time::Instant;

use anyhow::{Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::Run;
use crate::{
    client::STEP_TIMEOUT,
    origin::Origin,
    peer::{Peer, retry},
    process::{Cores, Process, free_port},
    report::Bound::AtMost,
};

const TABLE: &str = "Idle sidecar";
/// Counted from the start of the process, so it includes the wait for upstream's first responses.
const READY: &str = "ms until ready";
const RSS: &str = "RSS MB";

pub struct Sample {
    ready_ms: f64,
    pub rss_mb: f64,
    pub anonymous_rss_mb: f64,
}

pub async fn run(run: &mut Run) -> Result<()> {
    let origin = Origin::start(&run.env, 10)?;
    for _ in 0..run.sizes.rounds {
        let sample = measure(run, Peer::Vwproxy, &origin).await?;
        run.report.add(TABLE, "vwproxy", READY, sample.ready_ms);
        run.report.add(TABLE, "vwproxy", RSS, sample.rss_mb);
        run.report.add(TABLE, "vwproxy", "MB not mapped from files", sample.anonymous_rss_mb);
    }
    for (measure, bound) in [(RSS, 15.0), (READY, 100.0)] {
        let value = run.report.median(TABLE, "vwproxy", measure)?;
        run.report.target(format!("{TABLE}: {measure}"), value, AtMost(bound));
    }
    Ok(())
}

/// Starts `build` as a sidecar, waits until it is ready and has been idle for a while, and reads its memory.
pub async fn measure(run: &Run, build: Peer, origin: &Origin) -> Result<Sample> {
    let admin = free_port()?;
    let mut command = run.env.vwproxy(build, free_port()?, origin.port, "sidecar", admin)?;
    let started = Instant::now();
    let mut process = Process::spawn(&mut command, Cores::All, run.env.path("sidecar.log"))?;
    retry(&mut process, STEP_TIMEOUT, async || is_ready(admin).await).await?;
    let ready_ms = started.elapsed().as_secs_f64() * 1e3;
    tokio::time::sleep(2 * run.sizes.time).await;
    Ok(Sample { ready_ms, rss_mb: process.rss_mb()?, anonymous_rss_mb: process.anonymous_rss_mb()? })
}

async fn is_ready(admin: u16) -> Result<()> {
    let (mut stream, mut status) = (TcpStream::connect(("127.0.0.1", admin)).await?, [0; 12]);
    stream.write_all(b"GET /readyz HTTP/1.1\r\nhost: localhost\r\n\r\n").await?;
    stream.read_exact(&mut status).await?;
    ensure!(status.ends_with(b"200"), "it is not ready");
    Ok(())
}
