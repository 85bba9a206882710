//! Starts child processes on chosen cores, and reads their CPU time and memory. Linux only.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores that a process may run on. With two or more cores, the proxy under test has one to itself.
#[derive(Clone, Copy)]
pub enum Cores {
    Proxy,
    Driver,
    All,
}

/// The cores that the driver may use. First read before any thread is pinned, since pinning narrows the set.
pub static CORES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect()
});

impl Cores {
    /// Pins this thread to these cores. Threads and processes that it starts later inherit them.
    pub fn pin(self) -> Result<()> {
        let mut set = CpuSet::new();
        let cores = match self {
            Self::Proxy if CORES.len() > 1 => &CORES[..1],
            Self::Driver if CORES.len() > 1 => &CORES[1..],
            _ => &CORES[..],
        };
        cores.iter().for_each(|core| set.set(*core));
        sched_setaffinity(None, &set).context("cannot choose cores")
    }
}

/// A child process, which is killed when this is dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, cores: Cores, log: PathBuf) -> Result<Self> {
        let file = File::create(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        cores.pin()?;
        let process = command.spawn().map(|child| Self { child, log });
        Cores::Driver.pin()?;
        process.with_context(|| format!("cannot start {:?}", command.get_program()))
    }

    pub fn check_running(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        bail!("the process ended with {status}; {}", self.log_tail())
    }

    pub fn log_tail(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        format!("its log ends:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(2_000))..])
    }

    /// Returns the user and system time of all threads. It is read from `schedstat`, which counts
    /// nanoseconds, since `stat` counts only clock ticks.
    pub fn cpu(&self) -> Result<Duration> {
        let mut total = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            // A thread may just have ended.
            let Ok(stat) = fs::read_to_string(thread?.path().join("schedstat")) else { continue };
            total += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        anyhow::ensure!(total > 0, "this kernel reports no CPU time in /proc/<pid>/schedstat");
        Ok(Duration::from_nanos(total))
    }

    pub fn rss_mb(&self) -> Result<f64> {
        self.memory("VmRSS:")
    }

    pub fn peak_rss_mb(&self) -> Result<f64> {
        self.memory("VmHWM:")
    }

    /// Returns the RSS without the pages of the binary and its libraries, which all processes on a machine
    /// share.
    pub fn anonymous_rss_mb(&self) -> Result<f64> {
        self.memory("RssAnon:")
    }

    fn memory(&self, key: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(key)).context("the process has ended")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

pub fn free_port() -> Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}
