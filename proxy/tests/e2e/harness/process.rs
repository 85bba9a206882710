//! Child processes that are killed when their handle is dropped, and the programs that `./test.sh` installs.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")), log }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().unwrap() {
            let log = self.log();
            panic!(
                "exited with {status}:\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Waits for the process to end, and returns whether its exit code was 0.
    pub async fn exits_well(&mut self) -> bool {
        crate::eventually!(self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().success()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Asserts that the command exited with 1, and returns everything that it printed.
    #[track_caller]
    pub fn failed(self) -> String {
        assert_eq!(self.code, 1, "{}{}", self.stdout, self.stderr);
        self.stdout + &self.stderr
    }
}

pub async fn run(mut command: Command) -> Output {
    let running = tokio::task::spawn_blocking(move || command.stdin(Stdio::null()).output().unwrap());
    let output = super::in_time("a command", running).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        code: output.status.code().unwrap_or(-1),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A command for a program that `./test.sh` installs.
pub fn tool(name: &str) -> Command {
    Command::new(tool_path(name))
}

/// `KCP_BIN` replaces the pinned kcp, and the default tier prefers the prebuilt Kubernetes to the newest.
pub fn tool_path(name: &str) -> PathBuf {
    let kcp = std::env::var_os("KCP_BIN").filter(|path| !path.is_empty()).map(PathBuf::from);
    let chosen = match name {
        "kcp" => kcp,
        "kcp-front-proxy" => kcp.map(|kcp| kcp.with_file_name(name)).filter(|beside| beside.exists()),
        "kubectl" | "kube-apiserver" | "etcd" if !super::tiers::is_full() => {
            Some(repository().join(".tools/prebuilt").join(name)).filter(|prebuilt| prebuilt.exists())
        }
        _ => None,
    };
    let path = chosen.unwrap_or_else(|| repository().join(".tools/bin").join(name));
    assert!(path.exists(), "{} is missing; run ./test.sh, which installs it", path.display());
    path
}

/// The oldest kubectl that the examples and the docs support.
pub fn oldest_kubectl() -> PathBuf {
    repository().join(".tools/oldest-kubectl/kubectl")
}

/// A port that is free now. It is below the ephemeral range, so no outgoing connection can take it.
pub fn free_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let candidate = || {
        20_000
            + ((std::process::id() * 97 + NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)) % 10_000)
                as u16
    };
    std::iter::repeat_with(candidate)
        .take(1000)
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}
