//! Two real shards behind the real kcp-front-proxy, started on first use.

use std::path::PathBuf;

use serde_json::json;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{
    oidc::Issuer,
    pki::{Ca, Pair},
    process::{Process, free_port, tool},
    servers::{Server, apply_shipped_rbac, await_ready, folder, kcp_command, keep, once},
};
use crate::eventually;

pub const SECOND_SHARD: &str = "second";
const TLS: [&str; 2] = ["--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"];
const TRUST: [&str; 5] = [
    "--client-ca-file=users.crt",
    "--requestheader-client-ca-file=relays.crt",
    "--requestheader-username-headers=X-Remote-User",
    "--requestheader-group-headers=X-Remote-Group",
    "--requestheader-extra-headers-prefix=X-Remote-Extra-",
];

pub struct Sharded {
    /// kcp-front-proxy, which accepts tokens and no client certificates.
    pub front: Server,
    pub root: Server,
    pub second: Server,
    /// Signs the certificates of the shards' users.
    pub users: Ca,
    /// Signs the certificates of the front proxies that the shards trust.
    pub relays: Ca,
    /// The serving certificate of all three servers.
    pub serving: Pair,
    /// The client certificate from which the shards accept `X-Remote-*` headers.
    pub relay: Pair,
    pub issuer: Issuer,
    /// Holds `root-audit.log`, which records the list requests of the user `vwproxy` on the root shard.
    pub dir: PathBuf,
}

pub async fn sharded() -> &'static Sharded {
    static SHARDED: OnceCell<Option<Sharded>> = OnceCell::const_new();
    once(&SHARDED, async {
        let (sharded, processes, dir) = start(&[]).await;
        keep(processes, dir);
        sharded
    })
    .await
}

/// The processes are the root shard, the second shard and the front proxy. `flags` are for the shards.
pub async fn start(flags: &[&str]) -> (Sharded, Vec<Process>, TempDir) {
    let dir = folder();
    let write = |name: &str, content: &str| std::fs::write(dir.path().join(name), content).unwrap();
    let [ca, users, relays] = ["shards", "users", "relays"].map(Ca::new);
    let mut serving = ca.server("127.0.0.1");
    // A shard verifies other shards against its own serving certificate chain, so the chain includes the CA.
    serving.certificate += &ca.pem;
    serving.write(dir.path().join("tls"));
    let (relay, issuer) = (relays.user("front", &[]), Issuer::start().await);
    relay.write(dir.path().join("relay"));
    for (name, pem) in
        [("ca", &ca.pem), ("users", &users.pem), ("relays", &relays.pem), ("oidc", &issuer.fake.server.ca)]
    {
        write(&format!("{name}.crt"), pem);
    }
    let audited = json!({"level": "Metadata", "users": ["vwproxy"], "verbs": ["list"], "omitStages": ["RequestReceived"]});
    write(
        "audit.json",
        &json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [audited]}).to_string(),
    );

    let [front, root, second] = [(); 3].map(|()| Server { port: free_port(), ca: ca.pem.clone() });
    // A shard reads the context named `shard-base` from this kubeconfig.
    write(
        "masters",
        &root.kubeconfig("", json!({"token": "masters-token"})).replace("\"c\"", "\"shard-base\""),
    );
    write("external", &front.kubeconfig("", json!({"token": "external-token"})));
    let sharded =
        Sharded { front, root, second, users, relays, serving, relay, issuer, dir: dir.path().into() };

    let shard = |name: &str, server: &Server| {
        let mut kcp = kcp_command(dir.path(), name, server.port);
        kcp.args(TLS).args(TRUST).args(sharded.issuer.flags()).args(flags).args([
            "--logical-cluster-admin-kubeconfig=masters",
            "--external-logical-cluster-admin-kubeconfig=external",
            "--audit-policy-file=audit.json",
            &format!("--audit-log-path={name}-audit.log"),
        ]);
        kcp.args(["base", "virtual-workspace"].map(|kind| format!("--shard-{kind}-url={}", server.url())));
        kcp.args([format!("--shard-external-url={}", sharded.front.url()), format!("--shard-name={name}")]);
        if name == SECOND_SHARD {
            kcp.args(["--root-shard-kubeconfig-file=masters", "--cache-kubeconfig=masters"]);
        }
        Process::spawn(&mut kcp, dir.path().join(format!("{name}.log")))
    };
    let mut processes = vec![
        shard("root", &sharded.root),
        shard(SECOND_SHARD, &sharded.second),
        sharded.front_proxy(&sharded.front, "tls", &[]),
    ];
    for server in [&sharded.root, &sharded.second] {
        await_ready(&mut processes, || Some(server.clone())).await;
        apply_shipped_rbac(&server.client("masters").at("system:admin")).await;
    }
    await_front(&sharded.front).await;
    (sharded, processes, dir)
}

impl Sharded {
    /// Starts another front proxy, which accepts `X-Remote-*` headers from `relay`. That needs kcp 0.32.
    pub async fn trusting_front(&self) -> (Server, Process) {
        let front = Server { port: free_port(), ca: self.front.ca.clone() };
        let process = self.front_proxy(&front, "relay", &TRUST);
        await_front(&front).await;
        (front, process)
    }

    fn front_proxy(&self, front: &Server, pair: &str, flags: &[&str]) -> Process {
        let mapping = |path| {
            json!({
                "path": path, "backend": self.root.url(), "backend_server_ca": "ca.crt",
                "proxy_client_cert": format!("{pair}.crt"), "proxy_client_key": format!("{pair}.key"),
            })
        };
        let name = format!("front-{}", front.port);
        std::fs::write(
            self.dir.join(format!("{name}.json")),
            json!([mapping("/clusters/"), mapping("/services/")]).to_string(),
        )
        .unwrap();
        let mut proxy = tool("kcp-front-proxy");
        proxy.current_dir(&self.dir).args(TLS).args(flags);
        proxy.args(["--bind-address=127.0.0.1", "--root-kubeconfig=masters", "--shards-kubeconfig=masters"]);
        proxy.args([
            format!("--root-directory={name}"),
            format!("--mapping-file={name}.json"),
            format!("--secure-port={}", front.port),
        ]);
        Process::spawn(&mut proxy, self.dir.join(format!("{name}.log")))
    }
}

async fn await_front(front: &Server) {
    let (admin, url) =
        (front.client("admin").at("root"), format!("/apis/core.kcp.io/v1alpha1/shards/{SECOND_SHARD}"));
    eventually!(admin.try_send("GET", &url, Vec::new()).await.is_ok_and(|reply| reply.code == 200));
}
