//! One kcp and one plain cluster, started on first use and shared by all scenarios.

use std::{path::Path, sync::Mutex};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{
    Client,
    process::{Process, free_port, repository, tool},
};
use crate::eventually;

/// Each user's token is `<name>-token`. kcp 0.26 cannot finish a workspace that `masters` creates.
const TOKENS: &str = r#"admin-token,admin,1,"system:kcp:admin,admins"
masters-token,masters,2,system:masters
vwproxy-token,vwproxy,3
alice-token,alice,4
bob-token,bob,5
"#;
pub const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

static RUNNING: Mutex<Vec<(Vec<Process>, TempDir)>> = Mutex::new(Vec::new());

pub struct Server {
    pub port: u16,
    pub ca: String,
}

impl Server {
    pub fn client(&self, user: &str) -> Client {
        Client::new(self.port, &self.ca).user(user)
    }

    pub fn kubeconfig(&self, path: &str, user: Value) -> String {
        let cluster = json!({"server": format!("https://127.0.0.1:{}{path}", self.port), "certificate-authority-data": STANDARD.encode(&self.ca)});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": user}],
        });
        kubeconfig.to_string()
    }
}

pub fn stop_all() {
    RUNNING.lock().unwrap().clear();
}

pub async fn kcp() -> &'static Server {
    static KCP: OnceCell<Option<Server>> = OnceCell::const_new();
    once(&KCP, async {
        let (dir, port) = (folder(), free_port());
        let mut kcp = tool("kcp");
        kcp.current_dir(&dir).args([
            "start",
            "--root-directory=.",
            "--bind-address=127.0.0.1",
            "--token-auth-file=tokens.csv",
        ]);
        kcp.arg(format!("--secure-port={port}"));
        kcp.args(["client", "peer"].map(|kind| format!("--embedded-etcd-{kind}-port={}", free_port())));
        // Without it, old releases publish and dial the machine's outward address.
        let help = tool("kcp").args(["start", "options"]).output().unwrap();
        if String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("--external-hostname") {
            kcp.arg("--external-hostname=127.0.0.1");
        }
        let server = ready(vec![Process::spawn(&mut kcp, dir.path().join("log"))], dir, port).await;
        println!("kcp is {}", server.client("masters").at("root").read("/version").await["gitVersion"]);
        apply_shipped_rbac(&server.client("masters").at("system:admin")).await;
        server
    })
    .await
}

pub async fn plain() -> &'static Server {
    static PLAIN: OnceCell<Option<Server>> = OnceCell::const_new();
    once(&PLAIN, async {
        let (dir, port) = (folder(), free_port());
        let [clients, peers] = [free_port(), free_port()].map(|port| format!("http://127.0.0.1:{port}"));
        let mut etcd = tool("etcd");
        etcd.current_dir(&dir).args(["--unsafe-no-fsync", "--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        etcd.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers, &format!("--initial-cluster=default={peers}")]);

        let key = rcgen::KeyPair::generate().unwrap();
        std::fs::write(dir.path().join("sa.key"), key.serialize_pem()).unwrap();
        std::fs::write(dir.path().join("sa.pub"), key.public_key_pem()).unwrap();
        let mut api = tool("kube-apiserver");
        api.current_dir(&dir).args(["--etcd-servers", &clients, "--cert-dir=.", &format!("--secure-port={port}")]);
        api.args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]);
        api.args(["--service-account-key-file=sa.pub", "--service-account-signing-key-file=sa.key", "--service-account-issuer=test"]);
        api.args(["--token-auth-file=tokens.csv", "--authorization-mode=RBAC"]);

        let processes = vec![Process::spawn(&mut api, dir.path().join("log")), Process::spawn(&mut etcd, dir.path().join("etcd.log"))];
        let server = ready(processes, dir, port).await;
        let masters = server.client("masters");
        apply_shipped_rbac(&masters).await;
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
        let binding = json!({"metadata": {"name": "admins"}, "roleRef": role, "subjects": [{"kind": "Group", "name": "admins"}]});
        masters.create(&format!("{RBAC}/clusterrolebindings"), binding).await;
        eventually!(server.client("admin").get("/api/v1/namespaces").await.code == 200);
        server
    })
    .await
}

/// A server that cannot start is tried once, and fails every scenario that needs it.
async fn once(
    cell: &'static OnceCell<Option<Server>>,
    start: impl Future<Output = Server> + Send + 'static,
) -> &'static Server {
    cell.get_or_init(async || tokio::spawn(start).await.ok())
        .await
        .as_ref()
        .expect("the server did not start")
}

fn folder() -> TempDir {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("tokens.csv"), TOKENS).unwrap();
    dir
}

async fn ready(mut processes: Vec<Process>, dir: TempDir, port: u16) -> Server {
    let answering = async |dir: &Path| {
        let server = Server { port, ca: std::fs::read_to_string(dir.join("apiserver.crt")).ok()? };
        let reply = server.client("masters").try_send("GET", "/readyz", Vec::new()).await.ok()?;
        (reply.code == 200).then_some(server)
    };
    for _ in 0..600 {
        processes.iter_mut().for_each(Process::assert_running);
        if let Some(server) = answering(dir.path()).await {
            RUNNING.lock().unwrap().push((processes, dir));
            return server;
        }
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    }
    panic!("not ready after three minutes:\n{}", processes[0].log());
}

async fn apply_shipped_rbac(client: &Client) {
    let text = std::fs::read_to_string(repository().join("config/rbac.yaml")).unwrap();
    for object in serde_saphyr::from_multiple::<Value>(&text).unwrap() {
        client.create(&format!("{RBAC}/{}s", object["kind"].as_str().unwrap().to_lowercase()), object).await;
    }
}
