//! Starts each proxy with one worker, TLS on both sides and no access log.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::{
    client::{RequestSpec, STEP_TIMEOUT, Server},
    origin::Origin,
    process::{Cores, Process, free_port},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Direct,
    Haproxy,
    HaproxyHttp1,
    Nginx,
    NginxCache,
    FrontProxy,
    /// kcp-front-proxy that routes by its index, and checks tokens against a file.
    AuthenticatingFrontProxy,
    /// `vwproxy front-proxy`, with the same flags.
    DropIn,
    Vwproxy,
    /// vwproxy with `cache: true` on its replica.
    Cached,
    /// Like `Cached`, with this line of YAML too.
    View(&'static str),
    /// vwproxy with `shares`, and no replica in its config.
    Shares,
    /// vwproxy on all cores, with a worker for each, as it runs by default.
    AllCores,
    /// The build of vwproxy that `--baseline` names. Only the `baseline` scenario starts it.
    Baseline,
}

#[derive(clap::Args, Default)]
pub struct Binaries {
    /// Set by run.sh, from VWPROXY_BIN or its own build
    #[arg(long)]
    pub vwproxy: PathBuf,
    /// Another build of vwproxy to compare with. Adds the baseline scenario, which --only baseline runs alone
    #[arg(long, value_name = "PATH")]
    pub baseline: Option<PathBuf>,
    /// Set by run.sh, from KCP_BIN or its own build
    #[arg(long)]
    pub kcp: Option<PathBuf>,
    /// Set by run.sh, to the kcp-front-proxy in the same folder as kcp
    #[arg(long)]
    pub front_proxy: Option<PathBuf>,
}

/// What the scenarios share: the binaries, and a temporary folder for configs and logs. The folder has one CA
/// and one serving certificate, which all servers use.
pub struct TestEnv {
    dir: TempDir,
    ca: String,
    /// The bearer token that the real kcp is set up to accept. The fake kcp accepts any token.
    pub token: String,
    pub binaries: Binaries,
}

pub struct Running {
    pub peer: Peer,
    pub server: Server,
    /// The admin port, if the peer is vwproxy.
    admin: u16,
    process: Option<Process>,
}

impl Peer {
    pub const ALL: [Self; 6] =
        [Self::Direct, Self::Haproxy, Self::HaproxyHttp1, Self::Nginx, Self::FrontProxy, Self::Vwproxy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Haproxy => "HAProxy",
            Self::HaproxyHttp1 => "HAProxy, HTTP/1.1 upstream",
            Self::Nginx => "nginx",
            Self::NginxCache => "nginx, cache",
            Self::Cached => "vwproxy, cache",
            Self::View(keys) => keys,
            Self::Shares => "vwproxy, Shares",
            Self::AllCores => "vwproxy, all cores",
            Self::FrontProxy | Self::AuthenticatingFrontProxy => "kcp-front-proxy",
            Self::DropIn => "vwproxy front-proxy",
            Self::Vwproxy => "vwproxy",
            Self::Baseline => "baseline",
        }
    }
}

impl TestEnv {
    pub fn new(mut binaries: Binaries) -> Result<Self> {
        let optional = [&mut binaries.baseline, &mut binaries.kcp, &mut binaries.front_proxy];
        for path in optional.into_iter().flatten().chain([&mut binaries.vwproxy]) {
            *path = path.canonicalize().with_context(|| path.display().to_string())?;
        }
        let (mut params, ca_key, key) =
            (CertificateParams::default(), KeyPair::generate()?, KeyPair::generate()?);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "loadtest CA");
        let ca = params.self_signed(&ca_key)?.pem();
        let names = CertificateParams::new(["localhost".into(), "127.0.0.1".into()])?;
        let (certificate, key) =
            (names.signed_by(&key, &Issuer::new(params, ca_key))?.pem(), key.serialize_pem());
        let token = std::iter::repeat_with(fastrand::alphanumeric).take(64).collect();
        let env = Self { dir: TempDir::new()?, ca, token, binaries };
        env.write("ca.crt", &env.ca)?;
        env.write("tls.crt", &certificate)?;
        env.write("tls.key", &key)?;
        env.write("tls.pem", &(certificate + &key))?;
        Ok(env)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        fs::write(self.path(name), text).with_context(|| format!("cannot write {name}"))
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.dir);
        command
    }

    pub fn server(&self, port: u16) -> Result<Server> {
        Server::local(port, &self.ca)
    }

    pub fn request(&self, target: &str) -> Result<RequestSpec> {
        RequestSpec::new(target, Some(&self.token))
    }

    /// Writes a kubeconfig for the server on `port`, and returns the file's name.
    pub fn kubeconfig(&self, port: u16) -> Result<String> {
        let cluster =
            json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": "ca.crt"});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": self.token}}],
        });
        let name = format!("{port}.kubeconfig");
        self.write(&name, &kubeconfig.to_string()).map(|()| name)
    }

    /// Starts `peer` in front of the fake kcp.
    pub async fn start(&self, peer: Peer, origin: &Origin) -> Result<Running> {
        self.start_in_front_of(peer, origin.port, origin).await
    }

    /// Starts `peer` in front of the server on port `upstream`, and waits until it serves requests.
    /// kcp-front-proxy also needs a root shard, and is given `stub` for that.
    pub async fn start_in_front_of(&self, peer: Peer, upstream: u16, stub: &Origin) -> Result<Running> {
        let port = if peer == Peer::Direct { upstream } else { free_port()? };
        let configure = |name: &str, template: &str, alpn: &str| {
            let text =
                template.replace("@PORT@", &port.to_string()).replace("@ORIGIN@", &upstream.to_string());
            self.write(name, &text.replace("@ALPN@", alpn))
        };
        let admin = free_port()?;
        let mut first_path = "/clusters/root/api";
        let mut command;
        match peer {
            Peer::Direct => return Ok(Running { peer, server: self.server(port)?, admin, process: None }),
            Peer::Haproxy | Peer::HaproxyHttp1 => {
                let alpn = if peer == Peer::Haproxy { "h2" } else { "http/1.1" };
                configure("haproxy.cfg", include_str!("../peers/haproxy.cfg"), alpn)?;
                command = self.command("haproxy");
                command.args(["-db", "-f", "haproxy.cfg"]);
            }
            Peer::Nginx | Peer::NginxCache => {
                let cache =
                    if peer == Peer::NginxCache { include_str!("../peers/nginx-cache.conf") } else { "" };
                // Each nginx gets an empty cache.
                let cache = cache.replace("_path cache ", &format!("_path cache-{port} "));
                configure("nginx.conf", &include_str!("../peers/nginx.conf").replace("@CACHE@", &cache), "")?;
                command = self.command("nginx");
                command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(self.dir.path());
            }
            Peer::FrontProxy => {
                configure("mapping.yaml", include_str!("../peers/front-proxy.yaml"), "")?;
                command = self.front_proxy(peer, port, stub.port)?;
                command.arg("--mapping-file=mapping.yaml");
            }
            Peer::AuthenticatingFrontProxy | Peer::DropIn => {
                // vwproxy would reload files that are written again.
                let [mapping, tokens] = ["mapping.yaml", "tokens.csv"].map(|name| format!("{port}-{name}"));
                configure(&mapping, include_str!("../peers/front-proxy-index.yaml"), "")?;
                self.write(&tokens, &format!("{},driver,1,\"tenants,system:masters\"\n", self.token))?;
                command = self.front_proxy(peer, port, upstream)?;
                command.args(["--mapping-file", &mapping, "--token-auth-file", &tokens]);
                first_path = "/clusters/root:w0/api/v1/namespaces/shown-0/configmaps/one";
            }
            Peer::Vwproxy | Peer::Cached | Peer::View(_) | Peer::Shares | Peer::AllCores | Peer::Baseline => {
                command = self.vwproxy(peer, port, upstream, "gateway", admin)?
            }
        }
        let cores = if peer == Peer::AllCores { Cores::All } else { Cores::Proxy };
        let mut process = Process::spawn(&mut command, cores, self.path(&format!("{port}.log")))?;
        let (server, request) = (self.server(port)?, self.request(first_path)?);
        retry(&mut process, STEP_TIMEOUT, async || server.get_json(&request).await)
            .await
            .with_context(|| format!("{} did not start", peer.name()))?;
        if matches!(peer, Peer::Cached | Peer::View(_)) {
            retry(&mut process, STEP_TIMEOUT, async || has_copy(admin).await)
                .await
                .context("no copy was loaded")?;
        }
        Ok(Running { peer, server, admin, process: Some(process) })
    }

    pub async fn start_all(&self, origin: &Origin) -> Result<Vec<Running>> {
        let mut all = Vec::new();
        for peer in Peer::ALL {
            all.push(self.start(peer, origin).await?);
        }
        Ok(all)
    }

    /// Returns the command that starts kcp-front-proxy, or for `Peer::DropIn`, vwproxy in its place.
    fn front_proxy(&self, peer: Peer, port: u16, root_shard: u16) -> Result<Command> {
        let (program, subcommand) = match peer {
            Peer::DropIn => (&self.binaries.vwproxy, Some("front-proxy")),
            _ => (self.binaries.front_proxy.as_ref().context("this scenario needs --front-proxy")?, None),
        };
        let (mut command, root) = (self.command(program), self.kubeconfig(root_shard)?);
        command.args(subcommand).args(["--bind-address=127.0.0.1", &format!("--secure-port={port}")]);
        command.args(["--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--root-directory=front"]);
        command.args(["--root-kubeconfig", &root, "--shards-kubeconfig", &root]);
        command.env("GOMAXPROCS", "1").env_remove("RUST_LOG").env_remove("TOKIO_WORKER_THREADS");
        Ok(command)
    }

    /// Returns the command that starts `build`, which is one of the peers that are vwproxy. Under
    /// `--check` without `--baseline`, all are the same binary.
    pub fn vwproxy(&self, build: Peer, port: u16, upstream: u16, mode: &str, admin: u16) -> Result<Command> {
        // Each process has a file of its own, since it would reload one that is written again.
        let config = format!("{port}.yaml");
        let keys = match build {
            Peer::Cached => "cache: true".into(),
            Peer::View(key) => format!("cache: true\n    {key}"),
            _ => String::new(),
        };
        let rules = match build {
            Peer::Shares => include_str!("../peers/vwproxy-shares.yaml"),
            _ => include_str!("../peers/vwproxy-replica.yaml"),
        };
        self.write(
            &config,
            &[include_str!("../peers/vwproxy.yaml"), &rules.replace("# @KEYS@", &keys)].concat(),
        )?;
        let baseline = self.binaries.baseline.as_ref().filter(|_| build == Peer::Baseline);
        let mut command = self.command(baseline.unwrap_or(&self.binaries.vwproxy));
        command.args([
            "serve",
            "--config",
            &config,
            "--mode",
            mode,
            "--kubeconfig",
            &self.kubeconfig(upstream)?,
        ]);
        command.args([format!("--listen=127.0.0.1:{port}"), format!("--admin=127.0.0.1:{admin}")]);
        command.env_remove("RUST_LOG").env_remove("TOKIO_WORKER_THREADS");
        Ok(command)
    }
}

impl Running {
    /// Returns the proxy's process, or `None` for `Peer::Direct`.
    pub fn process(&self) -> Option<&Process> {
        self.process.as_ref()
    }

    /// The value of one of vwproxy's series, given without its prefix.
    pub async fn metric(&self, series: &str) -> Result<f64> {
        metric(self.admin, series).await
    }

    pub fn proxy(&self) -> Result<&Process> {
        self.process().context("there is no proxy")
    }
}

/// Fails unless the vwproxy with this admin port serves its replica from memory.
async fn has_copy(admin: u16) -> Result<()> {
    ensure!(metric(admin, r#"replica_cached{replica="widgets"}"#).await? == 1.0, "it is not cached yet");
    Ok(())
}

async fn metric(admin: u16, series: &str) -> Result<f64> {
    let (mut tcp, mut metrics) = (TcpStream::connect(("127.0.0.1", admin)).await?, String::new());
    tcp.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    tcp.read_to_string(&mut metrics).await?;
    let start = format!("vwproxy_{series} ");
    Ok(metrics
        .lines()
        .find_map(|line| line.strip_prefix(&start))
        .with_context(|| format!("no metric {series}"))?
        .parse()?)
}

/// Repeats `attempt` until it succeeds. Fails when `process` exits or `limit` has passed.
pub async fn retry<T>(
    process: &mut Process,
    limit: Duration,
    attempt: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match timeout(STEP_TIMEOUT / 6, attempt()).await.map_err(Into::into).flatten() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > limit => return Err(error.context(process.log_tail())),
            Err(_) => process.check_running()?,
        }
        sleep((started.elapsed() / 20).min(Duration::from_millis(200))).await;
    }
}
