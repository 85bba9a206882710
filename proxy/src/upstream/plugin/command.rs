//! Runs a plugin's command once.

use std::{
    io::{ErrorKind, IsTerminal},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube_client::config::{ExecConfig, ExecInteractiveMode};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tokio::{io::AsyncReadExt, process::Child};

use super::protocol::{self, Issued};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Leaves a person the time to log in.
const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_OUTPUT: u64 = 1 << 20;

#[derive(PartialEq)]
pub struct Command {
    pub program: String,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    api_version: Option<String>,
    /// The cluster's details, with `provideClusterInfo`.
    cluster: Option<Value>,
    install_hint: Option<String>,
    is_interactive: bool,
}

impl Command {
    pub fn new(exec: &ExecConfig, disables_compression: bool) -> Result<Self> {
        let program = exec.command.clone().context("exec has no command")?;
        let environment = exec.env.iter().flatten().map(|entry| {
            let [name, value] = ["name", "value"].map(|key| entry.get(key).cloned().unwrap_or_default());
            ensure!(!name.is_empty(), "an entry of exec.env has no name");
            Ok((name, value))
        });
        let is_interactive = match (&exec.interactive_mode, std::io::stdin().is_terminal()) {
            (Some(ExecInteractiveMode::Never), _) => false,
            (Some(ExecInteractiveMode::Always), false) => {
                bail!("exec.interactiveMode is Always, but standard input is not a terminal")
            }
            (_, is_terminal) => is_terminal,
        };
        let mut cluster = exec.cluster.as_ref().map(serde_json::to_value).transpose()?;
        if let Some(cluster) = cluster.as_mut().filter(|_| disables_compression) {
            cluster["disable-compression"] = true.into();
        }
        Ok(Self {
            program,
            arguments: exec.args.clone().unwrap_or_default(),
            environment: environment.collect::<Result<_>>()?,
            api_version: exec.api_version.clone(),
            cluster,
            install_hint: exec.install_hint.clone(),
            is_interactive,
        })
    }

    pub async fn run(&self) -> Result<Issued> {
        let limit = if self.is_interactive { INTERACTIVE_TIMEOUT } else { TIMEOUT };
        let output = tokio::time::timeout(limit, self.spawn()?.output()).await;
        let output = output.map_err(|_| anyhow!("it did not finish within {limit:?}, and was killed"))?;
        protocol::response(self.api_version.as_deref(), &output?)
    }

    fn spawn(&self) -> Result<Running> {
        let info = protocol::request(self.api_version.as_deref(), self.cluster.as_ref(), self.is_interactive);
        let mut command = tokio::process::Command::new(self.path());
        command
            .args(&self.arguments)
            .envs(self.environment.iter().cloned())
            .env("KUBERNETES_EXEC_INFO", info);
        command.stdout(Stdio::piped()).kill_on_drop(true);
        // A process group lets the plugin's children be killed with it, but could not read from the terminal.
        if !self.is_interactive {
            command.stdin(Stdio::null()).process_group(0);
        }
        let child = command.spawn().map_err(|error| match (error.kind(), &self.install_hint) {
            (ErrorKind::NotFound, None) => anyhow!("it is not installed"),
            (ErrorKind::NotFound, Some(hint)) => {
                anyhow!("it is not installed. {}", hint.trim().replace(char::is_control, " "))
            }
            _ => anyhow!("it cannot be started: {error}"),
        })?;
        Ok(Running { child, leads_group: !self.is_interactive })
    }

    /// Go searches its own `PATH` for the command, where Rust would search one that `exec.env` sets.
    fn path(&self) -> PathBuf {
        let folders = std::env::var_os("PATH").filter(|_| !self.program.contains('/')).unwrap_or_default();
        std::env::split_paths(&folders)
            .filter(|folder| folder.is_absolute())
            .map(|folder| folder.join(&self.program))
            .find(|path| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0))
            .unwrap_or_else(|| self.program.clone().into())
    }
}

/// Kills the plugin if it is dropped before the plugin has ended.
struct Running {
    child: Child,
    leads_group: bool,
}

impl Running {
    async fn output(mut self) -> Result<Vec<u8>> {
        let (stdout, mut output) = (self.child.stdout.take().context("it has no output")?, Vec::new());
        let size = stdout.take(MAX_OUTPUT + 1).read_to_end(&mut output).await?;
        ensure!(size as u64 <= MAX_OUTPUT, "it printed more than {} MiB", MAX_OUTPUT >> 20);
        let status = self.child.wait().await?;
        ensure!(status.success(), "it ended with {status}");
        Ok(output)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A child has an ID only until it has been waited for, so the ID cannot be another process's.
        let id = self.child.id().filter(|_| self.leads_group);
        if let Some(group) = id.and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            // Fails only if the whole group has ended.
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}
