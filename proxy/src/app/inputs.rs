//! Loads the config and the files that it names.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::time::Instant;

use crate::{
    auth::ClientCa,
    config::{self, Loaded, Overrides},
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
}

pub struct Inputs {
    pub loaded: Loaded,
    pub backends: Backends,
    pub renewals: Vec<Renewal>,
    /// `None` if the serving certificate is generated.
    pub pair: Option<ServingCertificate>,
    pub client_ca: Option<Arc<ClientCa>>,
}

impl ConfigFile {
    pub fn read(&self, files: &mut Files) -> Result<Loaded> {
        let bytes = self.path.as_ref().map_or(Ok(b"{}".to_vec()), |path| files.read(path))?;
        Ok(config::read(&self.path.clone().unwrap_or_default(), &bytes, &self.overrides))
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
            pair.map_err(|error| report.error("listen.tls", format!("{error:#}"))).ok()
        });
        let client_ca = config.listen.client_ca_file.as_ref().and_then(|path| {
            let ca = files
                .read(path)
                .and_then(|pem| ClientCa::parse(&pem).with_context(|| path.display().to_string()));
            let ca = files.or_last_good(format!("client CA {path:?}"), ca.map(Arc::new));
            ca.map_err(|error| report.error("listen.clientCAFile", format!("{error:#}"))).ok()
        });
        ensure!(report.is_clean(), "{report}");
        Ok(Self { loaded, backends, renewals, pair, client_ca })
    }
}
