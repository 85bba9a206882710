//! kcp and a plain cluster. One of each is started on first use and shared by most scenarios.

use std::{
    path::Path,
    process::Command,
    sync::{LazyLock, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{
    Client,
    process::{Process, free_port, repository, tool},
};
use crate::eventually;

/// Each user's token is `<name>-token`. On kcp 0.26, a workspace that `masters` creates never becomes ready.
const TOKENS: &str = r#"admin-token,admin,1,"system:kcp:admin,admins"
masters-token,masters,2,system:masters
vwproxy-token,vwproxy,3
alice-token,alice,4
bob-token,bob,5
external-token,external,6,system:kcp:external-logical-cluster-admin
"#;
pub const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

static RUNNING: Mutex<Vec<(Vec<Process>, TempDir)>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub struct Server {
    pub port: u16,
    pub ca: String,
}

impl Server {
    pub fn client(&self, user: &str) -> Client {
        Client::new(self.port, &self.ca).user(user)
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub fn kubeconfig(&self, path: &str, user: Value) -> String {
        Self::kubeconfig_of(
            json!({"server": self.url() + path, "certificate-authority-data": STANDARD.encode(&self.ca)}),
            user,
        )
    }

    pub fn kubeconfig_with(&self, ca_file: &str, user: Value) -> String {
        Self::kubeconfig_of(json!({"server": self.url(), "certificate-authority": ca_file}), user)
    }

    fn kubeconfig_of(cluster: Value, user: Value) -> String {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": user}],
        });
        kubeconfig.to_string()
    }
}

/// A server that belongs to one scenario, and is killed when the scenario drops it.
pub struct Owned {
    pub server: Server,
    command: Command,
    /// The API server comes first.
    processes: Vec<Process>,
    dir: TempDir,
}

impl Owned {
    pub async fn kcp(flags: &[String]) -> Self {
        let (dir, port) = (folder(), free_port());
        let mut command = kcp_command(dir.path(), ".", port);
        command.args(flags);
        let owned = Self::start(command, None, dir, port).await;
        apply_shipped_rbac(&owned.server.client("masters").at("system:admin")).await;
        owned
    }

    pub async fn plain() -> Self {
        let (dir, port) = (folder(), free_port());
        let [clients, peers] = [free_port(), free_port()].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = tool("etcd");
        etcd.current_dir(&dir).args([
            "--unsafe-no-fsync",
            "--listen-client-urls",
            &clients,
            "--advertise-client-urls",
            &clients,
        ]);
        etcd.args([
            "--listen-peer-urls",
            &peers,
            "--initial-advertise-peer-urls",
            &peers,
            &format!("--initial-cluster=default={peers}"),
        ]);

        let key = rcgen::KeyPair::generate().unwrap();
        std::fs::write(dir.path().join("sa.key"), key.serialize_pem()).unwrap();
        std::fs::write(dir.path().join("sa.pub"), key.public_key_pem()).unwrap();
        let mut api = tool("kube-apiserver");
        api.current_dir(&dir).args([
            "--etcd-servers",
            &clients,
            "--cert-dir=.",
            &format!("--secure-port={port}"),
        ]);
        api.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
        ]);
        api.args([
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=test",
        ]);
        api.args(["--token-auth-file=tokens.csv", "--authorization-mode=RBAC"]);

        let etcd = Process::spawn(&mut etcd, dir.path().join("etcd.log"));
        let owned = Self::start(api, Some(etcd), dir, port).await;
        let masters = owned.server.client("masters");
        apply_shipped_rbac(&masters).await;
        let role =
            json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
        let binding = json!({"metadata": {"name": "admins"}, "roleRef": role, "subjects": [{"kind": "Group", "name": "admins"}]});
        masters.create(&format!("{RBAC}/clusterrolebindings"), binding).await;
        eventually!(owned.server.client("admin").get("/api/v1/namespaces").await.code == 200);
        owned
    }

    /// Kills the API server, and starts it on the same data.
    pub async fn restart(&mut self) {
        self.processes[0].kill();
        self.processes[0] = Process::spawn(&mut self.command, self.dir.path().join("log"));
        await_ready(&mut self.processes, || Some(self.server.clone())).await;
    }

    async fn start(mut command: Command, etcd: Option<Process>, dir: TempDir, port: u16) -> Self {
        let mut processes =
            Vec::from_iter([Process::spawn(&mut command, dir.path().join("log"))].into_iter().chain(etcd));
        let certificate = dir.path().join("apiserver.crt");
        let server = await_ready(&mut processes, || {
            Some(Server { port, ca: std::fs::read_to_string(&certificate).ok()? })
        })
        .await;
        Self { server, command, processes, dir }
    }

    fn shared(self) -> Server {
        keep(self.processes, self.dir);
        self.server
    }
}

pub async fn kcp() -> &'static Server {
    static KCP: OnceCell<Option<Server>> = OnceCell::const_new();
    once(&KCP, async {
        let server = Owned::kcp(&[]).await.shared();
        println!("kcp is {}", server.client("masters").at("root").read("/version").await["gitVersion"]);
        server
    })
    .await
}

pub async fn plain() -> &'static Server {
    static PLAIN: OnceCell<Option<Server>> = OnceCell::const_new();
    once(&PLAIN, async {
        let server = Owned::plain().await.shared();
        println!("kube-apiserver is {}", server.client("masters").read("/version").await["gitVersion"]);
        server
    })
    .await
}

/// Whether this kcp release has CachedResources.
pub fn has_cached_resources() -> bool {
    kcp_knows("CacheAPIs")
}

fn kcp_knows(option: &str) -> bool {
    static HELP: LazyLock<String> = LazyLock::new(|| {
        let help = tool("kcp").args(["start", "options"]).output().unwrap();
        String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).into_owned()
    });
    HELP.contains(option)
}

/// A shard that runs in `dir`, and keeps its data in `root`.
pub fn kcp_command(dir: &Path, root: &str, port: u16) -> Command {
    let mut kcp = tool("kcp");
    kcp.current_dir(dir).args(["start", "--bind-address=127.0.0.1", "--token-auth-file=tokens.csv"]);
    kcp.args([format!("--root-directory={root}"), format!("--secure-port={port}")]);
    kcp.args(["client", "peer"].map(|kind| format!("--embedded-etcd-{kind}-port={}", free_port())));
    // Without this flag, old releases publish and dial the machine's external address.
    kcp.args(kcp_knows("--external-hostname").then_some("--external-hostname=127.0.0.1"));
    kcp.args(has_cached_resources().then_some("--feature-gates=CacheAPIs=true"));
    // The data has to survive a killed process, but not a crash of the machine.
    kcp.env("UNSAFE_E2E_HACK_DISABLE_ETCD_FSYNC", "true");
    kcp
}

/// Keeps the processes running, and their folder in place, until `stop_all`.
pub fn keep(processes: Vec<Process>, dir: TempDir) {
    RUNNING.lock().unwrap().push((processes, dir));
}

pub fn stop_all() {
    RUNNING.lock().unwrap().clear();
}

/// Starts a shared server on first use. If that fails, every scenario that needs it fails without a new attempt.
pub async fn once<T: Send + 'static>(
    cell: &'static OnceCell<Option<T>>,
    start: impl Future<Output = T> + Send + 'static,
) -> &'static T {
    cell.get_or_init(async || tokio::spawn(start).await.ok())
        .await
        .as_ref()
        .expect("the server did not start")
}

pub fn folder() -> TempDir {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("tokens.csv"), TOKENS).unwrap();
    dir
}

/// Waits for `/readyz` to succeed. `server` returns `None` until the server has written its certificate.
pub async fn await_ready(processes: &mut [Process], server: impl Fn() -> Option<Server>) -> Server {
    for _ in 0..1000 {
        processes.iter_mut().for_each(Process::assert_running);
        if let Some(server) = server()
            && server
                .client("masters")
                .try_send("GET", "/readyz", Vec::new())
                .await
                .is_ok_and(|reply| reply.code == 200)
        {
            return server;
        }
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    }
    panic!("not ready after five minutes:\n{}", processes[0].log());
}

pub async fn apply_shipped_rbac(client: &Client) {
    let text = std::fs::read_to_string(repository().join("config/rbac.yaml")).unwrap();
    for object in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
        client.create(&format!("{RBAC}/{}s", object["kind"].as_str().unwrap().to_lowercase()), object).await;
    }
}
