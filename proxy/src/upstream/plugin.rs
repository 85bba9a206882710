//! A kubeconfig's `exec` plugin: keeps its credential, and decides when to run it again.

mod command;
mod protocol;

use std::{
    sync::{Arc, Mutex, Weak},
    time::{Duration, SystemTime},
};

use command::Command;
use kube_client::config::ExecConfig;
pub use protocol::Issued;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::Error;
use crate::{log::warn_once, sync::lock};

/// How long a request waits for a run. It is below a lookup's timeout, so that the error names the plugin.
const REQUEST_WAIT: Duration = Duration::from_secs(8);
/// How long a credential is used at least. It may arrive expired, if its issuer's clock is behind.
const MIN_LIFETIME: Duration = Duration::from_secs(1);
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(16);
/// After this long without a further pause, the next one is `MIN_PAUSE` again.
const PAUSE_RESET: Duration = Duration::from_secs(60);

/// The plugins in use. As in client-go, users with the same `exec` section share one, also across reloads.
static PLUGINS: Mutex<Vec<Weak<Plugin>>> = Mutex::new(Vec::new());

pub struct Plugin {
    command: Command,
    state: watch::Sender<State>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum NoCredential {
    #[error("the credential plugin has not answered yet: {program}")]
    Waiting { program: String },
    #[error("the credential plugin failed: {program}: {cause}")]
    Failed { program: String, cause: String },
}

#[derive(Default)]
struct State {
    issued: Option<Arc<Issued>>,
    is_running: bool,
    /// Why the last run failed, if it did.
    failure: Option<NoCredential>,
    after_failure: Pause,
    after_refusal: Pause,
}

/// When a pause between runs ends, and its length, which doubles each time.
#[derive(Default)]
struct Pause(Option<(Instant, Duration)>);

impl Plugin {
    pub fn shared(exec: &ExecConfig, disables_compression: bool) -> anyhow::Result<Arc<Self>> {
        let command = Command::new(exec, disables_compression)?;
        let mut plugins = lock(&PLUGINS);
        plugins.retain(|plugin| plugin.strong_count() > 0);
        let known = plugins.iter().filter_map(Weak::upgrade).find(|plugin| plugin.command == command);
        Ok(known.unwrap_or_else(|| {
            let plugin = Arc::new(Self { command, state: watch::Sender::default() });
            plugins.push(Arc::downgrade(&plugin));
            plugin
        }))
    }

    /// Runs the plugin unless it has ever returned a credential, and waits for one until `deadline`.
    pub async fn first_answer(self: &Arc<Self>, deadline: Instant) -> Result<(), NoCredential> {
        if self.state.borrow().issued.is_none() {
            self.run_if(|state| state.issued.is_none(), deadline).await;
        }
        let state = self.state.borrow();
        if state.issued.is_some() { Ok(()) } else { Err(self.why_none(&state)) }
    }

    /// Returns the credential. If there is none, or it has expired, waits for a new one.
    pub async fn credential(self: &Arc<Self>) -> Result<Arc<Issued>, Error> {
        if let Some(issued) = self.state.borrow().valid() {
            return Ok(issued);
        }
        Box::pin(self.run_if(|state| state.valid().is_none(), Instant::now() + REQUEST_WAIT)).await;
        let state = self.state.borrow();
        state.valid().ok_or_else(|| Error::Unreachable(self.why_none(&state).to_string()))
    }

    /// Runs the plugin after a server has answered `refused` with 401, unless that credential has been
    /// replaced. Returns whether there is another one now.
    pub async fn replace(self: &Arc<Self>, refused: &Arc<Issued>) -> bool {
        let is_current = |state: &State| state.issued.as_ref().is_some_and(|it| Arc::ptr_eq(it, refused));
        let is_due = |state: &mut State| {
            let is_due = is_current(state) && state.after_refusal.is_over();
            is_due.then(|| state.after_refusal.begin()).is_some()
        };
        self.run_if(is_due, Instant::now() + REQUEST_WAIT).await;
        !is_current(&self.state.borrow())
    }

    /// Starts a run if one is due and allowed, and waits until none is under way, or until `deadline`. The run
    /// has a task of its own, so that it outlives a request that gives up.
    async fn run_if(self: &Arc<Self>, is_due: impl FnOnce(&mut State) -> bool, deadline: Instant) {
        let has_started = self.state.send_if_modified(|state| {
            let starts = !state.is_running && state.after_failure.is_over() && is_due(state);
            state.is_running |= starts;
            starts
        });
        if has_started {
            tokio::spawn(self.clone().run());
        }
        let mut state = self.state.subscribe();
        _ = timeout_at(deadline, state.wait_for(|state| !state.is_running)).await;
    }

    async fn run(self: Arc<Self>) {
        let outcome = self.command.run().await.map_err(|error| {
            let failure =
                NoCredential::Failed { program: self.command.program.clone(), cause: format!("{error:#}") };
            warn_once(&failure.to_string());
            failure
        });
        self.state.send_modify(|state| state.finish(outcome));
    }

    fn why_none(&self, state: &State) -> NoCredential {
        state
            .failure
            .clone()
            .filter(|_| !state.is_running)
            .unwrap_or_else(|| NoCredential::Waiting { program: self.command.program.clone() })
    }
}

impl State {
    fn valid(&self) -> Option<Arc<Issued>> {
        self.issued.clone().filter(|issued| issued.expires.is_none_or(|expires| SystemTime::now() <= expires))
    }

    /// After a failure the earlier credential stays in use until it expires.
    fn finish(&mut self, outcome: Result<Issued, NoCredential>) {
        self.is_running = false;
        match outcome {
            Ok(mut issued) => {
                issued.expires = issued.expires.map(|expires| expires.max(SystemTime::now() + MIN_LIFETIME));
                // An unchanged certificate keeps its address, and so its connections.
                let earlier = self.issued.as_ref().and_then(|earlier| earlier.certificate.clone());
                issued.certificate =
                    issued.certificate.map(|new| earlier.filter(|old| old.cert == new.cert).unwrap_or(new));
                (self.issued, self.failure) = (Some(Arc::new(issued)), None);
            }
            Err(failure) => {
                self.failure = Some(failure);
                self.after_failure.begin();
            }
        }
    }
}

impl Pause {
    fn is_over(&self) -> bool {
        self.0.is_none_or(|(end, _)| Instant::now() >= end)
    }

    fn begin(&mut self) {
        let recent = self.0.filter(|(end, _)| end.elapsed() < PAUSE_RESET);
        let length = recent.map_or(MIN_PAUSE, |(_, length)| MAX_PAUSE.min(2 * length));
        self.0 = Some((Instant::now() + length, length));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_a_limit_and_start_over() {
        let (mut pause, mut lengths) = (Pause::default(), Vec::new());
        for quiet in [0, 0, 0, 0, 0, 0, 60] {
            tokio::time::advance(Duration::from_secs(quiet)).await;
            pause.begin();
            let started = Instant::now();
            while !pause.is_over() {
                tokio::time::advance(Duration::from_secs(1)).await;
            }
            lengths.push(started.elapsed().as_secs());
        }
        assert_eq!(lengths, [1, 2, 4, 8, 16, 16, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_plugin_fails_requests_and_then_is_killed() {
        let exec = json!({"interactiveMode": "Never", "command": "sleep", "args": ["60"]});
        let plugin = Plugin::shared(&serde_json::from_value(exec).unwrap(), false).unwrap();
        let error = async || plugin.credential().await.err().unwrap().to_string();
        let started = Instant::now();
        for _ in 0..3 {
            assert!(error().await.contains("has not answered yet: sleep"));
        }
        assert!(error().await.contains("did not finish within 30s"));
        assert_eq!(started.elapsed().as_secs(), 30);
    }
}
