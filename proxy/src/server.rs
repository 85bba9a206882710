//! Wires the proxy together and runs its listeners.

mod access;
mod admin;
mod dispatch;
mod generation;
mod gzip;
mod handle;
pub mod inputs;
mod limiter;
mod listener;
#[cfg(test)]
mod model;
mod open;
mod patience;
mod policies;
mod reload;
pub mod state;
mod status;
mod webhook;

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use anyhow::Context;
use generation::Generation;
use inputs::{ConfigFile, Inputs};
use listener::Port;
use reload::Reloader;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    auth::Names,
    config::{Config, LogFormat},
    files::Files,
    log,
    metrics::METRICS,
};

pub const DEFAULT_ADMIN: &str = "127.0.0.1:9090";
/// At a shutdown, watches end this far apart on average, if the grace period has room for that.
const WATCH_SPACING: Duration = Duration::from_millis(50);

/// What lasts as long as the process.
struct App {
    generation: watch::Sender<Arc<Generation>>,
    limiter: limiter::Limiter,
    names: Names,
    /// Why the last reload has not applied everything.
    reload_errors: Mutex<Vec<String>>,
    /// Set once upstream has answered.
    ready: AtomicBool,
    shutdown: CancellationToken,
    /// Over how long watches end. Set before `shutdown`.
    drain: OnceLock<Duration>,
    /// Connections and tunnels.
    tasks: TaskTracker,
}

/// Serves until SIGINT or SIGTERM.
pub async fn run(file: ConfigFile) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let hangup = signal(SignalKind::hangup())?;
    let mut files = Files::default();
    let inputs = Inputs::load(file.read(&mut files)?, &Default::default(), &mut files).await?;
    let config = &inputs.loaded.config;
    log::use_json(config.log.format == LogFormat::Json);
    // Container runtimes start processes with 1,024, and Go programs raise that by themselves.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let listener = bind(&config.listen.address).context("listen.address")?;
    let admin_listener = match &config.admin {
        Some(admin) => Some(bind(&admin.address).context("admin.address")?),
        // Nobody asked for it, so a second instance on the machine should still start.
        None => bind(DEFAULT_ADMIN)
            .inspect_err(|error| tracing::warn!("no admin port: {error:#}; set admin.address"))
            .ok(),
    };
    let webhook_listener = match &config.admission.webhook {
        Some(webhook) => Some(bind(&webhook.address).context("admission.webhook.address")?),
        None => None,
    };
    let address = listener.local_addr()?;
    let reloader = Reloader::start(file, files, inputs, address)?;
    let app = reloader.app.clone();

    tokio::spawn(admin::await_upstream(app.clone()));
    if let Some(listener) = admin_listener {
        tracing::info!("admin on http://{}", listener.local_addr()?);
        tokio::spawn(admin::serve(app.clone(), listener));
    }
    if let Some(listener) = webhook_listener {
        tracing::info!("admission webhook on https://{}", listener.local_addr()?);
        app.tasks.spawn(listener::serve(app.clone(), listener, Port::Webhook, reloader.tls.clone()));
    }
    app.tasks.spawn(listener::serve(app.clone(), listener, Port::Api, reloader.tls.clone()));
    reloader.spawn(hangup)?;
    tracing::info!("serving on https://{address}");

    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    signalled().await;
    tokio::select! {
        () = app.shut_down() => {}
        () = signalled() => {}
    }
    Ok(())
}

impl App {
    fn new(generation: Generation) -> Arc<Self> {
        Arc::new(Self {
            generation: watch::Sender::new(Arc::new(generation)),
            limiter: limiter::Limiter::new(),
            names: Names::default(),
            reload_errors: Mutex::default(),
            ready: AtomicBool::new(false),
            shutdown: CancellationToken::new(),
            drain: OnceLock::new(),
            tasks: TaskTracker::new(),
        })
    }

    fn current(&self) -> Arc<Generation> {
        self.generation.borrow().clone()
    }

    async fn shut_down(&self) {
        let grace = Duration::from_secs(self.current().config.timeouts.shutdown_seconds);
        let watches = METRICS.open_watches();
        // The last watch still needs time to finish its event.
        let drain = *self.drain.get_or_init(|| WATCH_SPACING.mul_f64(watches as f64).min(grace.mul_f64(0.8)));
        tracing::info!(
            "shutting down: {watches} watches end within {drain:.1?}, and requests have {grace:?}"
        );
        self.shutdown.cancel();
        self.tasks.close();
        if tokio::time::timeout(grace, self.tasks.wait()).await.is_err() {
            tracing::warn!("cutting {} connections that are still open", self.tasks.len());
        }
    }
}

fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let address: SocketAddr = Config::socket_address(address).map_err(anyhow::Error::msg)?;
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // After a restart, every client connects at once.
        socket.listen(4096)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}
