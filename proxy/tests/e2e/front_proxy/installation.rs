//! The arguments and files that kcp's two installers give kcp-front-proxy.
//!
//! They differ from a pod's in three ways: paths lie in a temporary folder, the port is a free one, and the address is loopback.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{
    eventually,
    harness::{
        oidc::Issuer,
        pki::{Ca, Pair},
        process::{Process, free_port, tool_path},
        servers::{Server, has_cached_resources},
        shards::{SECOND_SHARD, Sharded},
        *,
    },
};

pub const MAPPING_FILE: &str = "/etc/kcp-front-proxy/config/path-mapping.yaml";
pub const CA_FILE: &str = "/etc/kcp/tls/ca/tls.crt";
const KUBECONFIG: &str = "/etc/kcp-front-proxy/kubeconfig/kubeconfig";
const RELAY: &str = "/etc/kcp-front-proxy/requestheader-client";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Installer {
    Operator,
    Chart,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Kcp,
    Vwproxy,
}

pub struct Installation<'a> {
    pub shards: &'a Sharded,
    /// Signs the certificates of the front proxy's users. The shards do not trust it.
    pub clients: Ca,
    pub args: Vec<String>,
    pub mappings: Vec<Value>,
    root: TempDir,
}

pub struct Running {
    pub server: Server,
    pub process: Process,
}

/// Whether the installers take this kcp for one that has `--requestheader-*`. Such a kcp also has mounts in `spec.mount`,
/// token webhooks and per-workspace OIDC.
pub fn is_recent_kcp() -> bool {
    has_cached_resources()
}

impl<'a> Installation<'a> {
    /// What the installer gives by default, for a kcp that is `is_recent` or not.
    pub fn new(installer: Installer, shards: &'a Sharded, is_recent: bool) -> Self {
        let (clients, root) = (Ca::new("front proxy's clients"), TempDir::new().unwrap());
        let mut it = Self { shards, clients, args: Vec::new(), mappings: Vec::new(), root };
        it.write_pair("/etc/kcp-front-proxy/tls", &shards.serving);
        it.write_pair(
            "/etc/kcp-front-proxy/kubeconfig-client-cert",
            &shards.users.user("kcp-front-proxy", &["system:masters"]),
        );
        it.write_pair(RELAY, &shards.relay);
        it.write("/etc/kcp-front-proxy/client-ca/tls.crt", &it.clients.pem);
        it.write(CA_FILE, &shards.root.ca);
        let [certificate, key] =
            ["crt", "key"].map(|it| format!("/etc/kcp-front-proxy/kubeconfig-client-cert/tls.{it}"));
        let kubeconfig = shards
            .root
            .kubeconfig_with(CA_FILE, json!({"client-certificate": certificate, "client-key": key}));
        it.write(KUBECONFIG, &kubeconfig.replace("\"c\"", "\"system:admin\""));
        it.add(&[
            &format!("--root-kubeconfig={KUBECONFIG}"),
            &format!("--shards-kubeconfig={KUBECONFIG}"),
            "--tls-private-key-file=/etc/kcp-front-proxy/tls/tls.key",
            "--tls-cert-file=/etc/kcp-front-proxy/tls/tls.crt",
            &format!("--mapping-file={MAPPING_FILE}"),
            "--client-ca-file=/etc/kcp-front-proxy/client-ca/tls.crt",
        ]);
        let (paths, ca_folder, names) = match installer {
            Installer::Operator => (
                &["/clusters/", "/services/"][..],
                "ca/requestheader-client",
                "kcp-front-proxy,kcp-mounts-proxy",
            ),
            Installer::Chart => (&["/"][..], "requestheader-client-ca", "kcp-mounts-proxy"),
        };
        paths.iter().for_each(|path| _ = it.map(path, &shards.root.url()));
        if is_recent {
            it.add_file(
                "--requestheader-client-ca-file",
                &format!("/etc/kcp/tls/{ca_folder}/tls.crt"),
                &shards.relays.pem,
            );
            it.add(&[
                &format!("--requestheader-allowed-names={names}"),
                "--requestheader-username-headers=X-Remote-User",
                "--requestheader-group-headers=X-Remote-Group",
                "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            ]);
        }
        if installer == Installer::Chart {
            it.add_file(
                "--service-account-key-file",
                "/etc/kcp/tls/service-account/tls.key",
                &it.service_account_key("root"),
            );
            it.add(&["--v=4", "--logging-format=json"]);
        }
        it
    }

    /// Both installers pass these flags for OIDC.
    pub fn add_oidc(&mut self, issuer: &Issuer) {
        self.add(&[
            &format!("--oidc-issuer-url={}", issuer.fake.server.url()),
            "--oidc-client-id=kcp",
            "--oidc-groups-claim=groups",
            "--oidc-username-claim=sub",
            "--oidc-username-prefix=oidc:",
            "--oidc-groups-prefix=",
        ]);
        self.add_file("--oidc-ca-file", "/etc/kcp/tls/oidc/ca.crt", &issuer.fake.server.ca);
    }

    /// kcp-operator passes each shard's key as a certificate.
    pub fn add_service_accounts(&mut self) {
        self.add(&["--service-account-lookup=false"]);
        for shard in ["root", SECOND_SHARD] {
            let key = rcgen::KeyPair::from_pem(&self.service_account_key(shard)).unwrap();
            let certificate = rcgen::CertificateParams::default().self_signed(&key).unwrap().pem();
            self.add_file(
                "--service-account-key-file",
                &format!("/etc/kcp/tls/{shard}/service-account/tls.crt"),
                &certificate,
            );
        }
    }

    pub fn add_token_file(&mut self, lines: &str) {
        self.add_file("--token-auth-file", "/etc/kcp/authentication/token/token.csv", lines);
    }

    pub fn add_webhook(&mut self, server: &Server) {
        self.add(&[
            "--authentication-token-webhook-cache-ttl=2m0s",
            "--authentication-token-webhook-version=v1",
        ]);
        let kubeconfig = server.kubeconfig("/authenticate", json!({"token": "for-the-webhook"}));
        self.add_file(
            "--authentication-token-webhook-config-file",
            "/etc/kcp/authentication/webhook/kubeconfig",
            &kubeconfig,
        );
    }

    /// Adds vwproxy's own config file.
    pub fn add_config(&mut self, config: Value) {
        self.add_file("--config", "/etc/vwproxy/config.yaml", &config.to_string());
    }

    pub fn add(&mut self, args: &[&str]) {
        self.args.extend(args.iter().map(|arg| (*arg).to_owned()));
    }

    pub fn add_file(&mut self, flag: &str, path: &str, content: &str) {
        self.write(path, content);
        self.args.push(format!("{flag}={path}"));
    }

    /// Adds an entry to the mapping file, and returns it.
    pub fn map(&mut self, path: &str, backend: &str) -> &mut Value {
        self.mappings.push_mut(json!({
            "path": path, "backend": backend, "backend_server_ca": CA_FILE,
            "proxy_client_cert": format!("{RELAY}/tls.crt"), "proxy_client_key": format!("{RELAY}/tls.key"),
        }))
    }

    /// Gives the mappings a larger CA bundle than the kubeconfig has, as kcp-operator's `caBundleSecretRef` does.
    pub fn trust_in_mappings(&mut self, ca: &str) {
        let bundle = "/etc/kcp/tls/ca/ca-bundle/tls.crt";
        self.write(bundle, &format!("{}{ca}", self.shards.root.ca));
        self.mappings.iter_mut().for_each(|mapping| mapping["backend_server_ca"] = bundle.into());
    }

    pub fn write(&self, path: &str, content: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, self.relocated(content)).unwrap();
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path.trim_start_matches('/'))
    }

    /// Runs the program as `/kcp-front-proxy`, with the container's root as its working folder.
    pub fn command(&self, program: Program, port: u16) -> Command {
        self.write(MAPPING_FILE, &serde_saphyr::to_string(&self.mappings).unwrap());
        let link = self.path(&format!("{program:?}/kcp-front-proxy"));
        if !link.exists() {
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            let binary =
                if program == Program::Kcp { tool_path("kcp-front-proxy") } else { proxy::binary().into() };
            symlink(binary, &link).unwrap();
        }
        let mut command = Command::new(link);
        command.current_dir(&self.root).arg(format!("--secure-port={port}")).arg("--bind-address=127.0.0.1");
        command.args(self.args.iter().map(|arg| self.relocated(arg)));
        command
    }

    pub async fn start(&self, program: Program) -> Running {
        self.start_on(program, free_port()).await
    }

    /// Waits for the installers' readiness probe.
    pub async fn start_on(&self, program: Program, port: u16) -> Running {
        let mut process = Process::spawn(
            &mut self.command(program, port),
            self.shards.dir.join(scene::unique("front") + ".log"),
        );
        let server = Server { port, ca: self.shards.root.ca.clone() };
        eventually!({
            process.assert_running();
            Client::new(port, &server.ca)
                .http1()
                .try_send("GET", "/readyz", Vec::new())
                .await
                .is_ok_and(|reply| reply.code == 200)
        });
        Running { server, process }
    }

    /// Every file and folder below the container's root.
    pub fn files(&self) -> Vec<PathBuf> {
        fn below(path: &Path) -> Vec<PathBuf> {
            let children =
                fs::read_dir(path).into_iter().flatten().flat_map(|entry| below(&entry.unwrap().path()));
            children.chain([path.to_owned()]).collect()
        }
        let mut files = below(self.root.path());
        files.sort();
        files
    }

    fn write_pair(&self, folder: &str, pair: &Pair) {
        self.write(&format!("{folder}/tls.crt"), &pair.certificate);
        self.write(&format!("{folder}/tls.key"), &pair.key);
    }

    fn relocated(&self, text: &str) -> String {
        ["/etc/kcp", "/etc/vwproxy"]
            .iter()
            .fold(text.to_owned(), |text, it| text.replace(it, self.path(it).to_str().unwrap()))
    }

    fn service_account_key(&self, shard: &str) -> String {
        fs::read_to_string(self.shards.dir.join(shard).join("sa.key")).unwrap()
    }
}

impl Running {
    /// A client with no credential.
    pub fn client(&self) -> Client {
        Client::new(self.server.port, &self.server.ca)
    }
}
