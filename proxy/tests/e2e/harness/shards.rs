//! Two real shards behind the real kcp-front-proxy, started on first use.

use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use serde_json::json;
use tokio::sync::OnceCell;

use super::{
    process::{Process, free_port, tool},
    servers::{Server, apply_shipped_rbac, await_ready, folder, kcp_command, keep, once},
};
use crate::eventually;

pub const SECOND_SHARD: &str = "second";

pub struct Sharded {
    pub front: Server,
    pub root: Server,
}

pub async fn sharded() -> &'static Sharded {
    static SHARDED: OnceCell<Option<Sharded>> = OnceCell::const_new();
    once(&SHARDED, start()).await
}

async fn start() -> Sharded {
    let dir = folder();
    let write = |name: &str, content: String| std::fs::write(dir.path().join(name), content).unwrap();
    let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(rcgen::DnType::CommonName, "shards");
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca_pem = ca.self_signed(&ca_key).unwrap().pem();
    let serving = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    // Shards trust their own chain when they dial each other.
    write("tls.crt", serving.signed_by(&key, &Issuer::new(ca, ca_key)).unwrap().pem() + &ca_pem);
    write("tls.key", key.serialize_pem());
    write("ca.crt", ca_pem.clone());

    let [front, root, second] = [(); 3].map(|()| Server { port: free_port(), ca: ca_pem.clone() });
    // A shard looks for a context of this name.
    write(
        "masters",
        root.kubeconfig("", json!({"token": "masters-token"})).replace("\"c\"", "\"shard-base\""),
    );
    write("external", front.kubeconfig("", json!({"token": "external-token"})));
    let mapping = |path| json!({"path": path, "backend": root.url(), "backend_server_ca": "ca.crt", "proxy_client_cert": "tls.crt", "proxy_client_key": "tls.key"});
    write("mapping", json!([mapping("/clusters/"), mapping("/services/")]).to_string());

    let tls = ["--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"];
    let shard = |name: &str, server: &Server| {
        let mut kcp = kcp_command(dir.path(), name, server.port);
        kcp.args(tls).args([
            "--logical-cluster-admin-kubeconfig=masters",
            "--external-logical-cluster-admin-kubeconfig=external",
        ]);
        kcp.args(["base", "virtual-workspace"].map(|kind| format!("--shard-{kind}-url={}", server.url())));
        kcp.args([format!("--shard-external-url={}", front.url()), format!("--shard-name={name}")]);
        if name == SECOND_SHARD {
            kcp.args(["--root-shard-kubeconfig-file=masters", "--cache-kubeconfig=masters"]);
        }
        Process::spawn(&mut kcp, dir.path().join(format!("{name}.log")))
    };
    let mut proxy = tool("kcp-front-proxy");
    proxy.current_dir(&dir).args(tls).args([
        "--root-directory=front",
        "--bind-address=127.0.0.1",
        "--mapping-file=mapping",
    ]);
    proxy.args([
        "--root-kubeconfig=masters",
        "--shards-kubeconfig=masters",
        &format!("--secure-port={}", front.port),
    ]);
    let mut processes = vec![
        shard("root", &root),
        shard(SECOND_SHARD, &second),
        Process::spawn(&mut proxy, dir.path().join("front.log")),
    ];

    for server in [&root, &second] {
        await_ready(&mut processes, || Some(server.clone())).await;
        apply_shipped_rbac(&server.client("masters").at("system:admin")).await;
    }
    let (admin, url) =
        (front.client("admin").at("root"), format!("/apis/core.kcp.io/v1alpha1/shards/{SECOND_SHARD}"));
    eventually!(admin.try_send("GET", &url, Vec::new()).await.is_ok_and(|reply| reply.code == 200));
    keep(processes, dir);
    Sharded { front, root }
}
