//! Child processes: where they run, and what they use. Linux only.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::LazyLock,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The proxy under test has one core to itself, if there are two or more.
#[derive(Clone, Copy)]
pub enum Cores {
    Proxy,
    Driver,
    All,
}

/// Read before any thread is pinned.
pub static CORES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect()
});

impl Cores {
    /// Pins this thread, and what it starts from now on.
    pub fn enter(self) -> Result<()> {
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

/// Killed when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, cores: Cores, log: PathBuf) -> Result<Self> {
        let file = File::create(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        cores.enter()?;
        let process = command.spawn().map(|child| Self { child, log });
        Cores::Driver.enter()?;
        process.with_context(|| format!("cannot start {:?}", command.get_program()))
    }

    pub fn check_running(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        bail!("the process ended with {status}; {}", self.log_end())
    }

    pub fn log_end(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        format!("its log ends:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(2_000))..])
    }

    /// User and system time of all threads, from the scheduler, which counts in nanoseconds.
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

    /// Without the pages of the binary and its libraries, which the processes of one machine share.
    pub fn own_rss_mb(&self) -> Result<f64> {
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
