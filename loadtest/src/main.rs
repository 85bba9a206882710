//! The load test's driver. `docs/performance.md` describes the method.

mod aim;
mod client;
mod expect;
mod kcp;
mod load;
mod objects;
mod origin;
mod peer;
mod plot;
mod process;
mod report;
mod scenario;
mod watchers;

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Compare vwproxy with other proxies, all on this machine. loadtest/run.sh calls this
    Compare(scenario::Compare),
    /// Send GETs to the server of a kubeconfig
    Aim(aim::Aim),
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
    rlimit::increase_nofile_limit(u64::MAX)?;
    if matches!(command, Command::Compare(_)) {
        process::Cores::Driver.pin()?;
    }
    let mut runtime = match std::thread::available_parallelism()?.get() {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    runtime.enable_all().build()?.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let work = async {
            match command {
                Command::Compare(compare) => compare.run().await,
                Command::Aim(aim) => aim.run().await,
            }
        };
        // On a signal the future is dropped, which kills the processes that it started.
        tokio::select! {
            outcome = Box::pin(work) => outcome,
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
        }
    })
}
