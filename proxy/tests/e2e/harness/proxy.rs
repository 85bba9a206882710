//! The real binary, and kubectl pointed at it.

use std::{path::PathBuf, process::Command};

use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Client,
    process::{Output, Process, free_port, run, tool},
};
use crate::eventually;

/// The limit on the proxy's heap, so that a test fails if the proxy buffers a large list.
const MEMORY_CAP_KIB: u32 = 192 << 10;

/// The binary under test. Set `VWPROXY_BIN` to test an installed one.
pub fn binary() -> String {
    std::env::var("VWPROXY_BIN").unwrap_or(env!("CARGO_BIN_EXE_vwproxy").to_owned())
}

/// A folder with `proxy.json` and the files that it names.
pub struct Setup {
    dir: TempDir,
    pub config: Value,
    pub port: u16,
    pub admin: u16,
    pub memory_cap_kib: u32,
}

impl Setup {
    pub fn new(mut config: Value) -> Self {
        let (port, admin) = (free_port(), free_port());
        config["listen"]["address"] = format!("127.0.0.1:{port}").into();
        config["admin"] = json!({"address": format!("127.0.0.1:{admin}")});
        Self { dir: TempDir::new().unwrap(), config, port, admin, memory_cap_kib: MEMORY_CAP_KIB }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes the config, and returns a command that runs `vwproxy` in this folder.
    pub fn command(&self, args: &str) -> Command {
        self.write("proxy.json", format!("{:#}", self.config));
        let mut command = Command::new("sh");
        // Limit open files to 1,024, as a container runtime does.
        command
            .args([
                "-c",
                &format!("ulimit -d {} && ulimit -Sn 1024 && exec \"$0\" \"$@\"", self.memory_cap_kib),
                &binary(),
            ])
            .args(args.split_whitespace());
        command.current_dir(&self.dir).env("RUST_LOG", "vwproxy=debug").env("TOKIO_WORKER_THREADS", "2");
        command
    }

    pub async fn run(&self, args: &str) -> Output {
        run(self.command(args)).await
    }

    pub async fn start(self) -> Proxy {
        self.start_with("serve --config proxy.json").await
    }

    pub async fn start_with(self, args: &str) -> Proxy {
        Proxy { process: self.serve(args).await, setup: self }
    }

    async fn serve(&self, args: &str) -> Process {
        let mut process = Process::spawn(&mut self.command(args), self.path("log"));
        eventually!({
            process.assert_running();
            process.log().contains("serving on")
        });
        process
    }
}

pub struct Proxy {
    pub process: Process,
    pub setup: Setup,
}

impl Proxy {
    /// Restarts on the same ports and `stateDir`, with the current `setup.config`.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = self.setup.serve("serve --config proxy.json").await;
    }

    /// A client with no credentials and no workspace.
    pub fn client(&self) -> Client {
        Client::new(self.setup.port, &self.setup.read(".vwproxy/ca.crt"))
    }

    pub async fn admin(&self, path: &str) -> (u16, String) {
        let tcp = tokio::net::TcpStream::connect(("127.0.0.1", self.setup.admin)).await.unwrap();
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(tcp)).await.unwrap();
        tokio::spawn(connection);
        let response = sender
            .send_request(http::Request::get(path).body(Empty::<bytes::Bytes>::new()).unwrap())
            .await
            .unwrap();
        (
            response.status().as_u16(),
            String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap(),
        )
    }

    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.admin("/status").await.1).unwrap()
    }

    /// The value of a series, given without `vwproxy_`.
    pub async fn metric(&self, series: &str) -> f64 {
        let (text, start) = (self.admin("/metrics").await.1, format!("vwproxy_{series} "));
        let value = text.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {series} in:\n{text}")).parse().unwrap()
    }

    /// The number of the proxy's tasks, minus one for each upstream connection.
    pub async fn busy_tasks(&self) -> f64 {
        self.status().await["tasks"].as_f64().unwrap() - self.metric("upstream_connections").await
    }

    /// Writes `setup.config`, which must have changed, and waits until it is in effect.
    pub async fn reload(&self) {
        let generation = async || self.status().await["config"]["generation"].take();
        let before = generation().await;
        self.setup.write("proxy.json", format!("{:#}", self.setup.config));
        eventually!(generation().await != before);
    }

    /// What `vwproxy status` prints, with single spaces between columns.
    pub async fn status_table(&self) -> String {
        collapse_spaces(
            &self.setup.run(&format!("status --admin http://127.0.0.1:{}", self.setup.admin)).await.ok(),
        )
    }

    /// Uses the kubeconfig that `vwproxy kubeconfig` prints.
    pub async fn kubectl(&self, workspace: &str, user: &str) -> Kubectl {
        let server = super::servers::Server { port: 1, ca: String::new() };
        self.setup.write("from", server.kubeconfig("", json!({"token": format!("{user}-token")})));
        let file = format!("{user}@{workspace}").replace(':', "-");
        self.setup.write(
            &file,
            self.setup
                .run(&format!("kubeconfig --config proxy.json --workspace {workspace} --from from"))
                .await
                .ok(),
        );
        Kubectl(self.setup.path(&file))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let log = self.process.log();
        if std::thread::panicking() {
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the proxy's log ends:\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
        } else {
            super::assert_lacks(&log, "-token");
            super::assert_lacks(&log, "panicked");
        }
    }
}

fn collapse_spaces(table: &str) -> String {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
}

/// kubectl with the kubeconfig at this path.
pub struct Kubectl(pub PathBuf);

impl Kubectl {
    fn command(&self, args: &str) -> Command {
        let mut command = tool("kubectl");
        command
            .env("KUBECONFIG", &self.0)
            .arg("--cache-dir")
            .arg(self.0.with_file_name("cache"))
            .args(args.split_whitespace());
        command
    }

    pub async fn run(&self, args: &str) -> Output {
        run(self.command(args)).await
    }

    /// Like `run`, with kubectl's ApplySets turned on.
    pub async fn with_apply_sets(&self, args: &str) -> Output {
        let mut command = self.command(args);
        command.env("KUBECTL_APPLYSET", "true");
        run(command).await
    }

    /// The output of a command that succeeds with no warning, with single spaces between columns.
    pub async fn ok(&self, args: &str) -> String {
        let output = self.run(args).await;
        assert_eq!(output.stderr, "", "kubectl {args}");
        collapse_spaces(&output.ok())
    }

    pub fn spawn(&self, args: &str) -> Process {
        Process::spawn(&mut self.command(args), self.0.with_file_name(format!("kubectl-{}.log", free_port())))
    }
}
