//! Sends GETs, as fast as they are answered or on a schedule, and checks each answer.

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
    client::{Call, Connection, PATIENCE, Protocol, Server},
    expect::Expect,
};

/// As many requests at once as there are entries.
pub struct Clients(Vec<Connection>);

/// A run ends at whichever bound it meets first.
#[derive(Clone, Copy)]
pub struct Plan {
    pub time: Duration,
    pub requests: u64,
    /// Unset, each client asks again once it has its answer.
    pub per_second: Option<u32>,
    /// Whether requests that were due in time are still sent after it.
    pub catches_up: bool,
}

pub struct Outcome {
    pub elapsed: Duration,
    pub latency: Latency,
}

/// In microseconds.
pub struct Latency(Histogram<u64>);

impl Plan {
    pub fn timed(time: Duration) -> Self {
        Self { time, requests: 10_000_000, per_second: None, catches_up: true }
    }

    pub fn counted(requests: usize) -> Self {
        Self { time: 10 * PATIENCE, requests: requests as u64, per_second: None, catches_up: true }
    }
}

impl Clients {
    /// On HTTP/2, `streams` clients share a connection.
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

    /// Goes through `calls` in turn, and counts answers in `done`. The first wrong one ends the run.
    pub async fn run(&mut self, calls: &[(Call, Expect)], plan: Plan, done: &Cell<u64>) -> Result<Outcome> {
        let started = Instant::now();
        let schedule = plan.per_second.map(|rate| Mutex::new(pace(started, rate, plan)));
        let (sent, latency) = (Cell::new(0), RefCell::new(Latency::default()));
        let work = async |connection: &mut Connection| loop {
            // Timed from when a request was due, so that a stall counts against all that it delays.
            let due = match &schedule {
                Some(schedule) => schedule.lock().await.recv().await,
                None => Some(Instant::now())
                    .filter(|now| *now - started < plan.time && sent.get() < plan.requests),
            };
            let Some(due) = due.filter(|_| plan.catches_up || started.elapsed() < plan.time) else {
                return anyhow::Ok(());
            };
            let (call, expect) = &calls[sent.replace(sent.get() + 1) as usize % calls.len()];
            expect.check(connection.get(call).await?).await.with_context(|| call.target.to_string())?;
            latency.borrow_mut().record(due.elapsed());
            done.set(done.get() + 1);
        };
        let all = timeout(plan.time + PATIENCE, try_join_all(self.0.iter_mut().map(work)));
        all.await
            .with_context(|| format!("requests were still unanswered {PATIENCE:?} after the run's end"))??;
        Ok(Outcome { elapsed: started.elapsed(), latency: latency.into_inner() })
    }
}

/// On a thread, since tokio's timers are a millisecond coarse.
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
