//! Puts changes to the config and its files into effect.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use arc_swap::ArcSwap;
use rustls::ServerConfig;
use tokio::{signal::unix::Signal, time::Instant};

use super::{
    App, Generation,
    inputs::{ConfigFile, Inputs},
    state,
};
use crate::{
    auth::Door,
    config::{Loaded, LogFormat, Mode},
    files::Files,
    log,
    metrics::METRICS,
    sync::lock,
    upstream::Renewal,
};

const POLL: Duration = Duration::from_millis(500);
/// A credential plugin or a full disk can get better with no file changing.
const RETRY: Duration = Duration::from_secs(30);
/// Also renews the generated certificate in time.
const REFRESH: Duration = Duration::from_secs(86_400);

pub struct Reloader {
    pub app: Arc<App>,
    pub tls: Arc<ArcSwap<ServerConfig>>,
    file: ConfigFile,
    files: Files,
    /// The config in effect.
    loaded: Loaded,
    address: SocketAddr,
    /// Read once, since an application reads its kubeconfig once.
    sidecar_token: Option<String>,
}

impl Reloader {
    pub fn start(file: ConfigFile, files: Files, inputs: Inputs, address: SocketAddr) -> Result<Self> {
        let loaded = inputs.loaded.clone();
        let config = &loaded.config;
        let sidecar_token =
            (config.mode == Mode::Sidecar).then(|| state::sidecar_token(config)).transpose()?;
        let (generation, tls) = prepare(inputs, address, sidecar_token.as_deref(), None)?;
        let (app, tls) = (App::new(generation), Arc::new(ArcSwap::from_pointee(tls)));
        Ok(Self { app, tls, file, files, loaded, address, sidecar_token })
    }

    /// On a thread of its own, since files and credential plugins block.
    pub fn spawn(self, hangup: Signal) -> std::io::Result<()> {
        let runtime = tokio::runtime::Handle::current();
        let run =
            move || runtime.block_on(self.app.shutdown.clone().run_until_cancelled_owned(self.run(hangup)));
        std::thread::Builder::new().name("reload".into()).spawn(run).map(drop)
    }

    async fn run(mut self, mut hangup: Signal) {
        let (mut seen, mut due) = (self.files.stamps.clone(), Instant::now() + REFRESH);
        loop {
            let is_asked = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            let now = self.files.stamps_now();
            // Half a file can be a valid one that shares more, so a change has to stand still first.
            let stands_still = std::mem::replace(&mut seen, now) == seen;
            if is_asked || stands_still && (seen != self.files.stamps || Instant::now() > due) {
                due = Instant::now() + if self.reload().await { REFRESH } else { RETRY };
            }
        }
    }

    /// Returns whether everything could be used.
    async fn reload(&mut self) -> bool {
        self.files = std::mem::take(&mut self.files).next_round();
        let mut errors = Vec::new();
        let loaded = self.file.read(&mut self.files);
        // Certificates and tokens still rotate under the last good config.
        for loaded in [loaded, Ok(self.loaded.clone())] {
            match async { self.apply(loaded?).await }.await {
                Ok(()) => break,
                Err(error) => errors.extend(format!("{error:#}").lines().map(str::to_owned)),
            }
        }
        errors.extend(self.files.broken.iter().cloned());
        errors.sort();
        errors.dedup();

        let is_whole = errors.is_empty();
        METRICS.reloads.of(if is_whole { "ok" } else { "failed" }).inc();
        METRICS.reload_errors.set(errors.len() as i64);
        if is_whole {
            tracing::info!("reloaded; the config is at generation {}", self.app.current().number);
        }
        errors.iter().for_each(|error| log::warn_once(&format!("keeping the last good one: {error}")));
        *lock(&self.app.reload_errors) = errors;
        is_whole
    }

    async fn apply(&mut self, loaded: Loaded) -> Result<()> {
        let current = self.app.current();
        let inputs = Inputs::load(loaded.clone(), &current.backends, &mut self.files).await?;
        if let Some(key) = current.config.needs_restart(&loaded.config) {
            bail!(
                loaded.report.describe(
                    key,
                    "changes only at a restart, and until then nothing else in this file does"
                )
            );
        }
        let (generation, tls) = prepare(inputs, self.address, self.sidecar_token.as_deref(), Some(&current))?;
        self.app.generation.send_replace(Arc::new(generation));
        self.tls.store(Arc::new(tls));
        self.loaded = loaded;
        Ok(())
    }
}

/// Changes nothing of the running proxy unless it succeeds.
fn prepare(
    Inputs { loaded: Loaded { config, .. }, backends, renewals, pair, client_ca }: Inputs,
    address: SocketAddr,
    sidecar_token: Option<&str>,
    previous: Option<&Generation>,
) -> Result<(Generation, ServerConfig)> {
    let identity = pair.map_or_else(|| state::generated_identity(&config), Ok)?;
    let tls = identity.server_config(client_ca.clone())?;
    let door = match (sidecar_token, client_ca.zip(config.request_header())) {
        (Some(token), _) => {
            let workspace = backends.sidecar_workspace(&config).inspect_err(|why| log::warn_once(why)).ok();
            state::write_sidecar_kubeconfig(&config, &identity, address, workspace, token)?;
            Door::sidecar(token)
        }
        (None, Some((ca, keys))) => Door::Certificates { ca, drop_groups: keys.drop_groups.clone() },
        (None, None) => Door::Gateway,
    };
    let generation = Generation::new(config, backends, door, previous)?;
    renewals.into_iter().for_each(Renewal::apply);
    log::use_json(generation.config.log.format == LogFormat::Json);
    METRICS.certificate_expiry.set(identity.expiry().unwrap_or_default());
    Ok((generation, tls))
}
