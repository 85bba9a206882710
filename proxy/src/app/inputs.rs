//! Loads the config and the files that it names.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, ensure};

use crate::{
    auth::ClientCa,
    config::{self, Loaded, Overrides},
    files::Files,
    server::state::ServingCertificate,
    upstream::Renewal,
    workspace::Backends,
};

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
    pub async fn load(mut loaded: Loaded, previous: &Backends, files: &mut Files) -> Result<Self> {
        let Loaded { config, report } = &mut loaded;
        let (backends, renewals) = Backends::load(config, previous, files, report).await;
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
