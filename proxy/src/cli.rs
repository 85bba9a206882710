//! The command line.

mod check;
mod kubeconfig;
mod status;

use std::{
    io::{IsTerminal, Read, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, Parser, Subcommand};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use crate::{
    config::{self, Loaded, Mode, Overrides},
    server::{self, state::Identity},
    workspace::Backends,
};

const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// A virtual workspace proxy for kcp: routed, filtered replicas and stamped APIBindings.
#[derive(Parser)]
#[command(name = "vwproxy", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve(ConfigArgs),
    /// Report every mistake in the config, then try each upstream, replica and permission
    Check {
        #[command(flatten)]
        config: ConfigArgs,
        /// Check the config file alone: open no other file and no connection
        #[arg(long)]
        offline: bool,
    },
    /// Print a kubeconfig that points at the proxy and trusts its CA
    Kubeconfig {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        wanted: kubeconfig::Wanted,
    },
    /// Show a running proxy's upstreams, replicas with their conditions, workspaces and watches
    Status(status::Wanted),
    /// Print the JSON Schema of the config file
    Schema,
}

#[derive(Args)]
#[command(group(ArgGroup::new("upstream").args(["config", "kubeconfig"]).required(true).multiple(true)))]
struct ConfigArgs {
    /// The config file, YAML or JSON
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// kcp's address and the proxy's own identity; replaces upstream.kubeconfig
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Replaces upstream.context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Replaces listen.address
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<String>,
    /// Replaces mode
    #[arg(long)]
    mode: Option<Mode>,
}

/// Runs the `vwproxy` command with the process's arguments.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    // The other commands print their findings themselves.
    let level = if matches!(command, Command::Serve(_)) { LevelFilter::INFO } else { LevelFilter::OFF };
    let filter = EnvFilter::builder().with_default_directive(level.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).init();
    // Fails only if a provider is installed already.
    drop(rustls::crypto::aws_lc_rs::default_provider().install_default());

    match tokio::runtime::Runtime::new()
        .map_err(Into::into)
        .and_then(|runtime| runtime.block_on(command.run()))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Serve(args) => {
                let (loaded, backends) = args.load_with_files().await?;
                server::run(loaded.config, backends).await
            }
            Self::Check { config: args, offline: true } => {
                let Loaded { report, .. } = args.load()?;
                ensure!(report.is_clean(), "{report}");
                print("ok: the file has no mistakes; nothing else was checked\n")
            }
            Self::Check { config: args, offline: false } => {
                let (loaded, backends) = args.load_with_files().await?;
                check::run(loaded, backends).await
            }
            Self::Kubeconfig { config: args, wanted } => {
                let Loaded { config, report } = args.load()?;
                ensure!(report.is_clean(), "{report}");
                print(&wanted.render(&config).await?)
            }
            Self::Status(wanted) => print(&wanted.render().await?),
            Self::Schema => print(&format!("{:#}\n", config::schema())),
        }
    }
}

impl ConfigArgs {
    fn load(self) -> Result<Loaded> {
        let mut bytes = b"{}".to_vec();
        if let Some(path) = &self.config {
            bytes.clear();
            let read = std::fs::File::open(path)
                .and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes));
            let size = read.with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                size as u64 <= MAX_CONFIG_BYTES,
                "{} is larger than {} MiB",
                path.display(),
                MAX_CONFIG_BYTES >> 20
            );
        }
        let overrides = Overrides {
            kubeconfig: self.kubeconfig,
            context: self.context,
            listen: self.listen,
            mode: self.mode,
        };
        Ok(config::read(&self.config.unwrap_or_default(), &bytes, &overrides))
    }

    /// Also reads the files that the config names, and reports their mistakes with its own.
    async fn load_with_files(self) -> Result<(Loaded, Backends)> {
        let mut loaded = self.load()?;
        let Loaded { config, report } = &mut loaded;
        let backends = Backends::load(config, report).await;
        let pair_was_read =
            ["listen.tls.certFile", "listen.tls.keyFile"].iter().all(|key| report.was_read(key));
        if let Some(Err(error)) =
            config.listen.tls.as_ref().filter(|_| pair_was_read).map(Identity::configured)
        {
            report.mistake("listen.tls", format!("{error:#}"));
        }
        ensure!(report.is_clean(), "{report}");
        Ok((loaded, backends))
    }
}

/// `print!` panics when the reader has gone, as `head` does.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the output")
        }
        _ => Ok(()),
    }
}
