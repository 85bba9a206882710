//! The serving certificate, and the files in `stateDir`.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    DEFAULT_VERSIONS, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::WebPkiClientVerifier,
    sign::SingleCertAndKey,
    version::TLS13,
};
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use crate::{
    auth::CertificateRequest,
    config::{Config, TlsFiles},
    files::Files,
    tls::{self, Roots, Usage},
};

const CA_LIFETIME: Duration = Duration::days(3650);
/// 825 days is the longest lifetime that Apple's verifier accepts.
const CERTIFICATE_LIFETIME: Duration = Duration::days(825);
const RENEW_WITHIN: Duration = Duration::days(365);

/// The serving certificate, its key, and the CA that clients should trust, all as PEM.
#[derive(Clone)]
pub struct ServingCertificate {
    chain: String,
    key: String,
    ca: String,
}

/// The configured certificate, or the one in `stateDir`, which is generated or renewed as needed.
pub fn serving_certificate(config: &Config) -> Result<ServingCertificate> {
    match &config.listen.tls {
        Some(tls) => ServingCertificate::configured(tls, &mut Files::default()),
        None => generated_certificate(config),
    }
}

pub fn generated_certificate(config: &Config) -> Result<ServingCertificate> {
    let dir = StateDir::lock(&config.state_dir)?;
    let (ca, ca_key) = match (dir.read("ca.crt")?, dir.read("ca.key")?) {
        (Some(ca), Some(key)) => (ca, KeyPair::from_pem(&key).with_context(|| dir.damaged("ca.key"))?),
        (Some(_), None) => return Err(anyhow!(dir.damaged("ca.key"))),
        (None, _) => {
            let key = KeyPair::generate()?;
            let ca = ca_params().self_signed(&key)?.pem();
            dir.write("ca.key", &key.serialize_pem(), 0o600)?;
            dir.write("ca.crt", &ca, 0o644)?;
            (ca, key)
        }
    };

    let hosts = generated_hosts(config);
    if let (Some(chain), Some(key)) = (dir.read("tls.crt")?, dir.read("tls.key")?) {
        let kept = ServingCertificate { chain, key, ca: ca.clone() };
        if kept.verify(&hosts, RENEW_WITHIN).is_ok() {
            return Ok(kept);
        }
    }
    let key = KeyPair::generate()?;
    let mut params = certificate_params("vwproxy", CERTIFICATE_LIFETIME);
    params.subject_alt_names = CertificateParams::new(hosts.clone())?.subject_alt_names;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let issued = ServingCertificate {
        chain: params.signed_by(&key, &Issuer::new(ca_params(), ca_key))?.pem(),
        key: key.serialize_pem(),
        ca,
    };
    issued.verify(&hosts, Duration::ZERO).with_context(|| dir.damaged("ca.crt"))?;
    dir.write("tls.key", &issued.key, 0o600)?;
    dir.write("tls.crt", &issued.chain, 0o644)?;
    Ok(issued)
}

pub fn generated_hosts(config: &Config) -> Vec<String> {
    let mut hosts: Vec<String> = ["localhost", "127.0.0.1", "::1"].map(str::to_owned).into();
    let addresses =
        config.admission.webhook.iter().map(|webhook| &webhook.address).chain([&config.listen.address]);
    hosts.extend(
        addresses
            .flat_map(|address| Config::socket_address(address))
            .map(|address| local_address(address).ip().to_string()),
    );
    hosts.extend(config.listen.hosts.clone());
    hosts.sort();
    hosts.dedup();
    hosts
}

impl ServingCertificate {
    pub fn configured(tls: &TlsFiles, files: &mut Files) -> Result<Self> {
        files.watch(&tls.key_file);
        let chain = files.read_text(&tls.cert_file)?;
        // The default CA is the chain's last certificate. Copy only that, since the file may also hold the key.
        let last = chain.rfind("-----BEGIN CERTIFICATE-----").and_then(|start| {
            const END: &str = "-----END CERTIFICATE-----";
            Some(format!("{}{END}\n", chain[start..].split_once(END)?.0))
        });
        let last = last.with_context(|| format!("{} holds no PEM certificate", tls.cert_file.display()))?;
        let ca = tls.ca_file.as_deref().map_or(Ok(last), |path| files.read_text(path))?;
        let certificate = Self { chain, key: files.read_text(&tls.key_file)?, ca };
        let paths = || format!("{} and {}", tls.cert_file.display(), tls.key_file.display());
        certificate.server_config(None, false).with_context(paths)?;
        Ok(certificate)
    }

    pub fn server_config(
        &self,
        request: Option<Arc<CertificateRequest>>,
        requires_tls13: bool,
    ) -> Result<ServerConfig> {
        let pair = tls::key_pair(self.chain.as_bytes(), self.key.as_bytes())
            .context("the certificate and the key are not a usable pair")?;
        let newest = [&TLS13];
        let mut tls = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_protocol_versions(if requires_tls13 { &newest } else { DEFAULT_VERSIONS })?
            .with_client_cert_verifier(match request {
                Some(request) => request,
                None => WebPkiClientVerifier::no_client_auth(),
            })
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(tls)
    }

    /// The certificate's `notAfter`, as a Unix timestamp.
    pub fn expiry(&self) -> Option<i64> {
        Some(tls::parse(&self.leaf().ok()?).ok()?.validity().not_after.timestamp())
    }

    /// Clients ignore the common name, so they accept no certificate that lacks these.
    pub fn has_alternative_names(&self) -> bool {
        let found = || Some(tls::parse(&self.leaf().ok()?).ok()?.subject_alternative_name().ok()?.is_some());
        found() == Some(true)
    }

    /// Whether the certificate is for `host`.
    pub fn names(&self, host: &str) -> bool {
        let names = || -> Result<()> { Ok(tls::verify_name(&self.leaf()?, &ServerName::try_from(host)?)?) };
        names().is_ok()
    }

    /// Checks that clients would still accept the certificate for every host at `ahead` from now.
    fn verify(&self, hosts: &[String], ahead: Duration) -> Result<()> {
        self.server_config(None, false)?;
        let then = UnixTime::since_unix_epoch(
            (OffsetDateTime::now_utc() + ahead - OffsetDateTime::UNIX_EPOCH).try_into()?,
        );
        Roots::new(tls::pem_certificates(self.ca.as_bytes()))?.verify(
            &self.leaf()?,
            &[],
            Usage::Server,
            then,
        )?;
        ensure!(hosts.iter().all(|host| self.names(host)), "the certificate lacks one of {hosts:?}");
        Ok(())
    }

    fn leaf(&self) -> Result<CertificateDer<'static>> {
        tls::pem_certificates(self.chain.as_bytes()).into_iter().next().context("there is no PEM certificate")
    }

    /// A kubeconfig with one context, which points at the proxy.
    pub fn kubeconfig(&self, server: &str, workspace: Option<&str>, user: Value) -> Result<String> {
        let server = server.trim_end_matches('/');
        let server =
            workspace.map_or(server.to_owned(), |workspace| format!("{server}/clusters/{workspace}"));
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "vwproxy",
            "contexts": [{"name": "vwproxy", "context": {"cluster": "vwproxy", "user": "vwproxy"}}],
            "clusters": [{"name": "vwproxy", "cluster": {"server": server, "certificate-authority-data": STANDARD.encode(&self.ca)}}],
            "users": [{"name": "vwproxy", "user": user}],
        });
        yaml(&kubeconfig)
    }

    pub fn ca(&self) -> &str {
        &self.ca
    }
}

pub fn yaml(value: &Value) -> Result<String> {
    Ok(serde_saphyr::to_string_with_options(
        value,
        serde_saphyr::ser_options! { prefer_block_scalars: false },
    )?)
}

/// Reads or creates the sidecar's token. It is stored, since an application reads its kubeconfig only once.
pub fn sidecar_token(config: &Config) -> Result<String> {
    let dir = StateDir::lock(&config.state_dir)?;
    if let Some(token) = dir.read("token")? {
        ensure!(token.trim().len() >= 32, dir.damaged("token"));
        return Ok(token.trim().to_owned());
    }
    let mut random = [0; 32];
    aws_lc_rs::rand::fill(&mut random).map_err(|_| anyhow!("the system has no randomness"))?;
    let token = URL_SAFE_NO_PAD.encode(random);
    dir.write("token", &token, 0o600)?;
    Ok(token)
}

pub fn write_sidecar_kubeconfig(
    config: &Config,
    certificate: &ServingCertificate,
    address: SocketAddr,
    workspace: Option<&str>,
    token: &str,
) -> Result<()> {
    let kubeconfig =
        certificate.kubeconfig(&format!("https://{address}"), workspace, json!({"token": token}))?;
    let dir = StateDir::lock(&config.state_dir)?;
    if dir.read("kubeconfig").ok().flatten().as_ref() != Some(&kubeconfig) {
        dir.write("kubeconfig", &kubeconfig, 0o600)?;
        tracing::info!("wrote {}", config.state_dir.join("kubeconfig").display());
    }
    Ok(())
}

/// Replaces an unspecified address, such as 0.0.0.0, with loopback, so that local clients can connect to it.
pub fn local_address(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
    }
    address
}

/// The generated CA's parameters. Do not change its name: renewed certificates must match the stored CA's subject.
fn ca_params() -> CertificateParams {
    let mut params = certificate_params("vwproxy CA", CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn certificate_params(name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    // Allows for a client's slow clock.
    params.not_before = OffsetDateTime::now_utc() - Duration::hours(1);
    params.not_after = params.not_before + lifetime;
    // Python's strict certificate verification requires this extension.
    params.use_authority_key_identifier_extension = true;
    params
}

/// `stateDir` under a file lock, since `serve` and `kubeconfig` may initialize it at the same time.
struct StateDir<'a> {
    path: &'a Path,
    _lock: File,
}

impl<'a> StateDir<'a> {
    fn lock(path: &'a Path) -> Result<Self> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::open(path)?;
            lock.lock().map(|()| lock)
        };
        Ok(Self { path, _lock: open().with_context(|| format!("cannot use stateDir {}", path.display()))? })
    }

    fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.path.join(name);
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// Writes a file atomically, by renaming a temporary file.
    fn write(&self, name: &str, text: &str, mode: u32) -> Result<()> {
        let (draft, path) = (self.path.join(format!(".{name}.new")), self.path.join(name));
        let write = || {
            let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    fn damaged(&self, name: &str) -> String {
        format!(
            "{} is missing or damaged; restore it, or remove the folder and give clients new kubeconfigs",
            self.path.join(name).display()
        )
    }
}
