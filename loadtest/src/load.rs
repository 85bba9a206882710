//! Sends GETs, either back to back or at a fixed rate, and checks each response.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use tokio::{
    sync::{Mutex, mpsc},
    time::timeout,
};

use crate::{
    client::{Connection, Protocol, RequestSpec, STEP_TIMEOUT, Server},
    expect::Expect,
};

/// One connection or HTTP/2 stream for each client. A client has one request in flight at a time.
pub struct Clients(Vec<Connection>);

/// How much load to send. A run ends after `time` or after `requests`, whichever comes first.
#[derive(Clone, Copy)]
pub struct Plan {
    pub time: Duration,
    pub requests: u64,
    /// The fixed rate. With `None`, each client sends its next request as soon as it has a response.
    pub per_second: Option<u32>,
    /// Whether requests that were due before `time` ran out are still sent afterwards.
    pub catches_up: bool,
}

pub struct Outcome {
    pub elapsed: Duration,
    pub latency: Latency,
}

/// A histogram of latencies, in microseconds.
pub struct Latency(Histogram<u64>);

impl Plan {
    pub fn timed(time: Duration) -> Self {
        Self { time, requests: 10_000_000, per_second: None, catches_up: true }
    }

    pub fn counted(requests: usize) -> Self {
        Self { time: 10 * STEP_TIMEOUT, requests: requests as u64, per_second: None, catches_up: true }
    }
}

impl Clients {
    /// Connects `clients` clients. On HTTP/2, `streams` of them share a connection.
    pub async fn connect(
        server: &Server,
        protocol: Protocol,
        clients: usize,
        streams: usize,
    ) -> Result<Self> {
        let mut all: Vec<Connection> = Vec::new();
        for index in 0..clients {
            all.push(match all.last().filter(|_| index % streams > 0).and_then(Connection::share) {
                Some(shared) => shared,
                None => server.connect(protocol).await?,
            });
        }
        Ok(Self(all))
    }

    /// Sends `requests` round robin, and counts the responses in `done`. The first wrong response ends the
    /// run.
    pub async fn run(
        &mut self,
        requests: &[(RequestSpec, Expect)],
        plan: Plan,
        done: &Cell<u64>,
    ) -> Result<Outcome> {
        let started = Instant::now();
        let schedule = plan.per_second.map(|rate| Mutex::new(pace(started, rate, plan)));
        let (sent, latency) = (Cell::new(0), RefCell::new(Latency::default()));
        let work = async |connection: &mut Connection| loop {
            // Latency counts from when a request was due, so that a stall adds to every request that it
            // delays.
            let due = match &schedule {
                Some(schedule) => schedule.lock().await.recv().await,
                // The first request is sent however late it is, so that no sample is empty.
                None => Some(Instant::now()).filter(|now| {
                    sent.get() == 0 || *now - started < plan.time && sent.get() < plan.requests
                }),
            };
            let Some(due) = due.filter(|_| plan.catches_up || started.elapsed() < plan.time) else {
                return anyhow::Ok(());
            };
            let (request, expect) = &requests[sent.replace(sent.get() + 1) as usize % requests.len()];
            expect.check(connection.get(request).await?).await.with_context(|| request.target.to_string())?;
            latency.borrow_mut().record(due.elapsed());
            done.set(done.get() + 1);
        };
        let all = timeout(plan.time + STEP_TIMEOUT, try_join_all(self.0.iter_mut().map(work)));
        all.await.with_context(|| {
            format!("requests were still unanswered {STEP_TIMEOUT:?} after the run's end")
        })??;
        Ok(Outcome { elapsed: started.elapsed(), latency: latency.into_inner() })
    }
}

/// Yields each request's due time when it arrives. Uses a thread, since tokio's timers have a resolution of
/// only a millisecond.
fn pace(start: Instant, per_second: u32, plan: Plan) -> mpsc::Receiver<Instant> {
    let (sender, receiver) = mpsc::channel(1024);
    std::thread::spawn(move || {
        let offsets = (0..plan.requests).map(|index| Duration::from_secs(index) / per_second);
        offsets.take_while(|offset| *offset < plan.time).try_for_each(|offset| {
            std::thread::sleep(offset.saturating_sub(start.elapsed()));
            sender.blocking_send(start + offset)
        })
    });
    receiver
}

impl Outcome {
    pub fn per_second(&self) -> f64 {
        self.latency.count() as f64 / self.elapsed.as_secs_f64()
    }
}

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new_with_max(3_600_000_000, 3).expect("the bounds are valid"))
    }
}

impl Latency {
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_micros() as u64);
    }

    pub fn merge(&mut self, other: &Self) {
        self.0 += &other.0;
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn ms(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }
}
