//! Loads the config and the files that it names.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::time::Instant;

use crate::{
    auth::Authenticator,
    config::{self, FrontProxyFlags, Loaded, Overrides},
    files::Files,
    server::state::ServingCertificate,
    upstream::Renewal,
    workspace::Backends,
};

/// How long a start or a reload waits for credential plugins. A start then goes on, and a reload is retried.
const SERVING_PLUGIN_WAIT: Duration = Duration::from_secs(2);
/// Longer than any plugin may run.
const FULL_PLUGIN_WAIT: Duration = Duration::from_secs(3600);

pub struct ConfigFile {
    /// `None` if there are only flags.
    pub path: Option<PathBuf>,
    pub overrides: Overrides,
    pub front_proxy: Option<Box<FrontProxyFlags>>,
}

pub struct Inputs {
    pub loaded: Loaded,
    pub backends: Backends,
    pub renewals: Vec<Renewal>,
    /// `None` if the serving certificate is generated.
    pub pair: Option<ServingCertificate>,
    pub authenticator: Authenticator,
}

impl ConfigFile {
    pub fn read(&self, files: &mut Files) -> Result<Loaded> {
        let bytes = self.path.as_ref().map_or(Ok(b"{}".to_vec()), |path| files.read(path))?;
        let mut overrides = self.overrides.clone();
        if let Some(flags) = &self.front_proxy {
            let mapping_file = files.read(&flags.mapping_file).context("--mapping-file")?;
            overrides.settings = flags.settings(&mapping_file, self.path.is_some())?;
        }
        Ok(config::read(&self.path.clone().unwrap_or_default(), &bytes, &overrides))
    }
}

impl Inputs {
    /// Loads the files that the config names, and reports their errors together with the config's.
    pub async fn load(loaded: Loaded, previous: &Backends, files: &mut Files) -> Result<Self> {
        Self::load_within(FULL_PLUGIN_WAIT, loaded, previous, files).await
    }

    /// Like `load`, but does not wait for a slow credential plugin.
    pub(super) async fn load_to_serve(
        loaded: Loaded,
        previous: &Backends,
        files: &mut Files,
    ) -> Result<Self> {
        Self::load_within(SERVING_PLUGIN_WAIT, loaded, previous, files).await
    }

    async fn load_within(
        plugin_wait: Duration,
        mut loaded: Loaded,
        previous: &Backends,
        files: &mut Files,
    ) -> Result<Self> {
        let Loaded { config, report } = &mut loaded;
        let (backends, renewals) =
            Backends::load(config, previous, files, report, Instant::now() + plugin_wait).await;
        let pair_was_read =
            ["listen.tls.certFile", "listen.tls.keyFile"].iter().all(|key| report.was_read(key));
        let pair = config.listen.tls.as_ref().filter(|_| pair_was_read).and_then(|tls| {
            let pair = ServingCertificate::configured(tls, files);
            let pair = files.or_last_good(format!("{tls:?}"), pair);
            report.ok("listen.tls", pair)
        });
        let authenticator = Authenticator::load(config, files, report).await;
        ensure!(report.is_clean(), "{report}");
        Ok(Self { loaded, backends, renewals, pair, authenticator })
    }
}
