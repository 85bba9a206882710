//! Reloads the config and the files that it names, when they change or at SIGHUP.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use arc_swap::ArcSwap;
use rustls::ServerConfig;
use tokio::{signal::unix::Signal, time::Instant};

use super::inputs::{ConfigFile, Inputs};
use crate::{
    auth::Authenticator,
    config::{Loaded, LogFormat, Mode},
    files::Files,
    log,
    metrics::METRICS,
    pipeline::{Generation, Pipeline},
    server::{admin::AdminState, state},
    sync::lock,
    upstream::Renewal,
};

const POLL: Duration = Duration::from_millis(500);
/// When to retry a failed reload. A credential plugin or a full disk can recover without any file changing.
const RETRY: Duration = Duration::from_secs(30);
/// A daily reload renews the generated certificate in time.
const REFRESH: Duration = Duration::from_secs(86_400);

pub struct Reloader {
    pub admin: Arc<AdminState>,
    pub tls: Arc<ArcSwap<ServerConfig>>,
    file: ConfigFile,
    files: Files,
    /// The config in effect.
    loaded: Loaded,
    address: SocketAddr,
    /// The sidecar's token. Reloads keep it, since an application reads its kubeconfig only once.
    sidecar_token: Option<String>,
}

impl Reloader {
    pub fn start(file: ConfigFile, files: Files, inputs: Inputs, address: SocketAddr) -> Result<Self> {
        let loaded = inputs.loaded.clone();
        let config = &loaded.config;
        let sidecar_token =
            (config.mode == Mode::Sidecar).then(|| state::sidecar_token(config)).transpose()?;
        let (generation, tls) = prepare(inputs, address, sidecar_token.as_deref(), None)?;
        let admin = AdminState {
            pipeline: Pipeline::new(generation),
            reload_errors: Default::default(),
            probes: Arc::default(),
        };
        Ok(Self {
            admin: Arc::new(admin),
            tls: Arc::new(ArcSwap::from_pointee(tls)),
            file,
            files,
            loaded,
            address,
            sidecar_token,
        })
    }

    /// Runs on a thread of its own, since reading files blocks.
    pub fn spawn(self, hangup: Signal) -> std::io::Result<()> {
        let runtime = tokio::runtime::Handle::current();
        let run = move || {
            runtime.block_on(self.admin.pipeline.shutdown.clone().run_until_cancelled_owned(self.run(hangup)))
        };
        std::thread::Builder::new().name("reload".into()).spawn(run).map(drop)
    }

    async fn run(mut self, mut hangup: Signal) {
        let (mut seen, mut due) = (self.files.stamps.clone(), Instant::now() + REFRESH);
        loop {
            let got_sighup = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            let now = self.files.stamps_now();
            // Wait until the files are unchanged for one poll: a half-written config can be valid and share too much.
            let is_stable = std::mem::replace(&mut seen, now) == seen;
            if got_sighup || is_stable && (seen != self.files.stamps || Instant::now() > due) {
                due = Instant::now() + if self.reload().await { REFRESH } else { RETRY };
            }
        }
    }

    /// Returns true if the config and all its files loaded without errors.
    async fn reload(&mut self) -> bool {
        self.files = std::mem::take(&mut self.files).next_round();
        let mut errors = Vec::new();
        let loaded = self.file.read(&mut self.files);
        // If the new config fails, apply the last good one again, so that certificates and tokens still rotate.
        for loaded in [loaded, Ok(self.loaded.clone())] {
            match async { self.apply(loaded?).await }.await {
                Ok(()) => break,
                Err(error) => errors.extend(format!("{error:#}").lines().map(str::to_owned)),
            }
        }
        errors.extend(self.files.broken.iter().cloned());
        errors.sort();
        errors.dedup();

        let is_ok = errors.is_empty();
        METRICS.reloads.of(if is_ok { "ok" } else { "failed" }).inc();
        METRICS.reload_errors.set(errors.len() as i64);
        if is_ok {
            tracing::info!("reloaded; the config is at generation {}", self.admin.pipeline.current().number);
        }
        errors
            .iter()
            .for_each(|error| log::warn_once(&format!("keeping the last good version of a file: {error}")));
        *lock(&self.admin.reload_errors) = errors;
        is_ok
    }

    async fn apply(&mut self, loaded: Loaded) -> Result<()> {
        let current = self.admin.pipeline.current();
        let inputs = Inputs::load_to_serve(loaded.clone(), &current.backends, &mut self.files).await?;
        if let Some(key) = current.config.needs_restart(&loaded.config) {
            bail!(
                loaded.report.describe(
                    key,
                    "changes only at a restart, and until then nothing else in this file does"
                )
            );
        }
        let (generation, tls) = prepare(inputs, self.address, self.sidecar_token.as_deref(), Some(&current))?;
        self.admin.pipeline.generation.send_replace(Arc::new(generation));
        self.tls.store(Arc::new(tls));
        self.loaded = loaded;
        Ok(())
    }
}

/// Builds the next generation and its TLS config. A failure leaves the running proxy unchanged.
fn prepare(
    Inputs { loaded: Loaded { config, .. }, backends, renewals, pair, mut authenticator }: Inputs,
    address: SocketAddr,
    sidecar_token: Option<&str>,
    previous: Option<&Generation>,
) -> Result<(Generation, ServerConfig)> {
    let certificate = pair.map_or_else(|| state::generated_certificate(&config), Ok)?;
    let tls = certificate.server_config(authenticator.certificate_request(), config.listen.require_tls13)?;
    if let Some(token) = sidecar_token {
        let workspace = backends.sidecar_workspace(&config).inspect_err(|why| log::warn_once(why)).ok();
        state::write_sidecar_kubeconfig(&config, &certificate, address, workspace, token)?;
        authenticator = Authenticator::sidecar(token);
    }
    let generation = Generation::new(config, backends, authenticator, previous)?;
    renewals.into_iter().for_each(Renewal::apply);
    log::use_json(generation.config.log.format == LogFormat::Json);
    METRICS.certificate_expiry.set(certificate.expiry().unwrap_or_default());
    Ok((generation, tls))
}
