//! Opens many watches, and checks that each receives every event exactly once and in order. An event carries
//! its sequence number and the time it was sent in `spec.mark`.

use std::{
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use http::Method;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use memchr::memmem::Finder;
use serde_json::Value;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    client::{Connection, Protocol, RequestSpec, STEP_TIMEOUT, Server, success_body},
    load::Latency,
};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A set of open watches, which are closed when this is dropped.
pub struct Watchers {
    reading: JoinSet<Result<()>>,
    delays: Arc<Mutex<Latency>>,
    marks: u64,
    /// The number of responses with `Retry-After` that came while the watches were opened.
    pub retries: usize,
}

impl Watchers {
    /// Opens one HTTP/2 connection for each group of watches, `at_once` at a time.
    pub async fn open(server: &Server, groups: &[Vec<RequestSpec>], at_once: usize) -> Result<Self> {
        let group = async |requests: &Vec<RequestSpec>| {
            let connection = server.connect(Protocol::Http2).await?;
            try_join_all(requests.iter().map(|request| open(&connection, request))).await
        };
        let opening = stream::iter(groups).map(group).buffer_unordered(at_once).try_concat();
        let opened = timeout(3 * STEP_TIMEOUT, opening).await.context("the watches did not all open")??;
        let mut watchers = Self { reading: JoinSet::new(), delays: Arc::default(), marks: 0, retries: 0 };
        for (body, retries) in opened {
            watchers.retries += retries;
            watchers.reading.spawn(read(body, watchers.delays.clone()));
        }
        Ok(watchers)
    }

    /// Whether every watch is still open, and has had no event since the last measurement.
    pub fn are_idle(&mut self) -> bool {
        self.reading.try_join_next().is_none() && self.delays.lock().expect("no holder panics").count() == 0
    }

    /// Calls `write` with `count` marks at the given rate; `write` must store each in `spec.mark`. Waits
    /// until every watch has received every event, and returns the delays.
    pub async fn measure_delivery(
        &mut self,
        count: u32,
        per_second: u32,
        mut write: impl AsyncFnMut(Value) -> Result<()>,
    ) -> Result<Latency> {
        let started = START.elapsed();
        for index in 0..count {
            let due = started + Duration::from_secs(index.into()) / per_second;
            sleep(due.saturating_sub(START.elapsed())).await;
            self.marks += 1;
            // The timer may fire up to 2 ms late. Lateness beyond that means that earlier writes were slow,
            // so it counts as delay.
            let sent = START.elapsed().min(due + Duration::from_millis(2));
            write(format!("{} {}", self.marks, sent.as_nanos()).into()).await?;
        }
        let (expected, deadline) =
            (u64::from(count) * self.reading.len() as u64, Instant::now() + STEP_TIMEOUT);
        loop {
            if let Some(ended) = self.reading.try_join_next() {
                ended??;
                bail!("a watch ended");
            }
            let got = self.delays.lock().expect("no holder panics").count();
            if got >= expected {
                return Ok(std::mem::take(&mut *self.delays.lock().expect("no holder panics")));
            }
            ensure!(Instant::now() < deadline, "{} of {expected} events were lost", expected - got);
            sleep(Duration::from_millis(10)).await;
        }
    }
}

/// Opens one watch, and returns its body and the number of retries. Honours `Retry-After`, as client-go does.
async fn open(connection: &Connection, request: &RequestSpec) -> Result<(Incoming, usize)> {
    let (mut connection, mut retries) = (connection.share().context("watches need HTTP/2")?, 0);
    loop {
        let response = connection.send(Method::GET, request, Bytes::new()).await?;
        match response.headers().get("retry-after").filter(|_| retries < 10) {
            Some(seconds) => sleep(Duration::from_secs(seconds.to_str()?.parse()?)).await,
            None => return Ok((success_body(request, response).await?, retries)),
        }
        retries += 1;
    }
}

async fn read(mut body: Incoming, delays: Arc<Mutex<Latency>>) -> Result<()> {
    static MARK: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("\"mark\":\""));
    let (mut buffer, mut last) = (Vec::new(), 0);
    while let Some(frame) = body.frame().await {
        buffer.extend_from_slice(&frame?.into_data().unwrap_or_default());
        let (now, mut start) = (START.elapsed(), 0);
        for end in memchr::memchr_iter(b'\n', &buffer) {
            let line = &buffer[std::mem::replace(&mut start, end + 1)..end];
            let unexpected = || format!("a watch got {:.300}", String::from_utf8_lossy(line));
            let at = MARK.find(line).with_context(unexpected)? + MARK.needle().len();
            let mark = line[at..].split(|byte| *byte == b'"').next().unwrap_or_default();
            let (number, sent) = str::from_utf8(mark)?.split_once(' ').with_context(unexpected)?;
            last += 1;
            ensure!(number.parse() == Ok(last), "a watch got event {number} in place of {last}");
            delays
                .lock()
                .expect("no holder panics")
                .record(now.saturating_sub(Duration::from_nanos(sent.parse()?)));
        }
        buffer.drain(..start);
    }
    Ok(())
}
