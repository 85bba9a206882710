//! Wires the proxy together and runs its listeners.

mod admin;
mod handle;
mod listener;
mod metrics;
#[cfg(test)]
mod model;
pub mod state;
mod status;

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::Context;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    auth::Door,
    catalog::{Catalog, Virtuals},
    config::{Config, Mode},
    discovery::Discovery,
    replica::Replicas,
    workspace::{Backends, Workspaces},
};

pub const DEFAULT_ADMIN: &str = "127.0.0.1:9090";
/// How long requests may finish after a signal.
const DRAIN: Duration = Duration::from_secs(5);

struct App {
    config: Config,
    door: Door,
    workspaces: Arc<Workspaces>,
    replicas: Arc<Replicas>,
    discovery: Arc<Discovery>,
    metrics: metrics::Metrics,
    /// Set once upstream has answered.
    ready: AtomicBool,
    shutdown: CancellationToken,
}

/// Serves until SIGINT or SIGTERM.
pub async fn run(config: Config, backends: Backends) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let identity = state::serving_identity(&config)?;
    let listener = bind(&config.listen.address).await.context("listen.address")?;
    let admin_listener = match &config.admin {
        Some(admin) => Some(bind(&admin.address).await.context("admin.address")?),
        // Nobody asked for it, so a second instance on the machine should still start.
        None => bind(DEFAULT_ADMIN)
            .await
            .inspect_err(|error| tracing::warn!("no admin port: {error:#}; set admin.address"))
            .ok(),
    };
    let address = listener.local_addr()?;
    let door = match config.mode {
        Mode::Gateway => Door::Gateway,
        Mode::Sidecar => {
            let workspace =
                backends.sidecar_workspace(&config).inspect_err(|why| tracing::warn!("{why}")).ok();
            Door::sidecar(&state::write_sidecar_kubeconfig(&config, &identity, address, workspace)?)
        }
    };
    let app = Arc::new(App::new(config, backends, door)?);

    tokio::spawn(admin::await_upstream(app.clone()));
    if let Some(listener) = admin_listener {
        tracing::info!("admin on http://{}", listener.local_addr()?);
        tokio::spawn(admin::serve(app.clone(), listener));
    }
    let connections = TaskTracker::new();
    connections.spawn(listener::serve(app.clone(), listener, identity.server_config()?, connections.clone()));
    tracing::info!("serving on https://{address}");

    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    signalled().await;
    tracing::info!("shutting down");
    app.shutdown.cancel();
    connections.close();
    tokio::select! {
        _ = tokio::time::timeout(DRAIN, connections.wait()) => {}
        () = signalled() => {}
    }
    Ok(())
}

impl App {
    fn new(config: Config, backends: Backends, door: Door) -> anyhow::Result<Self> {
        let workspaces = Arc::new(Workspaces::new(backends, config.limits));
        let catalog = Arc::new(Catalog::new(&config, workspaces.clone())?);
        let virtuals = Virtuals::new(workspaces.clone());
        let shutdown = CancellationToken::new();
        Ok(Self {
            discovery: Arc::new(Discovery::new(catalog.clone())),
            replicas: Arc::new(Replicas { catalog, virtuals, shutdown: shutdown.clone() }),
            metrics: metrics::Metrics::new(),
            ready: AtomicBool::new(false),
            config,
            door,
            workspaces,
            shutdown,
        })
    }
}

async fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let address: SocketAddr = Config::socket_address(address).map_err(anyhow::Error::msg)?;
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
