//! The command line.

mod admit;
mod check;
mod front_proxy;
mod kubeconfig;
mod route;
mod status;
mod webhook;
mod why;

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, CommandFactory, Parser, Subcommand};
use tokio::runtime::{Builder, Runtime};
use tracing::level_filters::LevelFilter;

use crate::{
    app::{
        self,
        inputs::{ConfigFile, Inputs},
    },
    config::{self, Loaded, Mode, Overrides},
    files::Files,
    log, share,
};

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
    /// Run the proxy with kcp-front-proxy's flags and mapping file
    FrontProxy(front_proxy::FrontProxyArgs),
    /// Report every error in the config, then try each upstream, replica and permission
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
        args: kubeconfig::KubeconfigArgs,
    },
    /// Say where a request would go, which rule chose that, and what would be done to the response
    Route {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        args: route::RouteArgs,
    },
    /// Ask the live servers why a workspace or a user does or does not see a resource or an object
    Why {
        #[command(flatten)]
        args: why::WhyArgs,
        #[command(flatten)]
        config: ConfigArgs,
    },
    /// Run the admission rules on a manifest, offline, and print each rule's verdict
    Admit {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        args: admit::AdmitArgs,
    },
    /// Show a running proxy's upstreams, replicas with their conditions, Shares, policies, workspaces and watches
    Status(status::StatusArgs),
    /// Print the configurations that make an API server call the admission webhook
    Webhook {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        args: webhook::WebhookArgs,
    },
    /// Print the JSON Schema of the config file
    Schema {
        /// Print the APIResourceSchema and the APIExport of Shares instead
        #[arg(long)]
        shares: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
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
    /// Replaces admin.address
    #[arg(long, value_name = "IP:PORT")]
    admin: Option<String>,
    /// Replaces mode
    #[arg(long)]
    mode: Option<Mode>,
}

/// Runs the `vwproxy` command with the process's arguments.
pub fn main() -> ExitCode {
    let command = Cli::parse_from(front_proxy::arguments()).command;
    // The other commands print their findings themselves.
    let level = match &command {
        Command::Serve(_) => LevelFilter::INFO,
        Command::FrontProxy(args) if args.serves() => LevelFilter::INFO,
        _ => LevelFilter::OFF,
    };
    log::start(level);
    // Fails only if a provider is installed already.
    drop(rustls::crypto::aws_lc_rs::default_provider().install_default());

    match runtime().map_err(Into::into).and_then(|runtime| runtime.block_on(command.run())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// With one core, the simpler scheduler is cheaper, and its strict order gathers more frames into each write.
fn runtime() -> std::io::Result<Runtime> {
    let asked = std::env::var("TOKIO_WORKER_THREADS").ok().and_then(|count| count.parse().ok());
    match asked.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from) {
        1 => Builder::new_current_thread().enable_all().build(),
        workers => Builder::new_multi_thread().worker_threads(workers).enable_all().build(),
    }
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Serve(config) => app::run(config.file()).await,
            Self::FrontProxy(args) => args.run().await,
            Self::Check { config, offline: true } => {
                config.read()?;
                print("ok: the file has no mistakes; nothing else was checked\n")
            }
            Self::Check { config, offline: false } => check::run(load(config.file()).await?).await,
            Self::Why { config, args } => args.run(load(config.file()).await?).await,
            Self::Kubeconfig { config, args } => print(&args.render(&config.read()?.config).await?),
            Self::Route { config, args } => print(&args.render(&config.read()?).await?),
            Self::Admit { config, args } => args.run(&config.read()?.config),
            Self::Status(args) => print(&args.render().await?),
            Self::Webhook { config, args } => print(&args.render(&config.read()?.config)?),
            Self::Schema { shares: true } => print(&share::manifests()?),
            Self::Schema { shares: false } => print(&format!("{:#}\n", config::schema())),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "vwproxy", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }
    }
}

impl ConfigArgs {
    fn file(self) -> ConfigFile {
        let Self { config, kubeconfig, context, listen, admin, mode } = self;
        let overrides = Overrides { kubeconfig, context, listen, admin, mode, settings: Vec::new() };
        ConfigFile { path: config, overrides, front_proxy: None }
    }

    /// Reads the config file alone, and fails if it has errors.
    fn read(self) -> Result<Loaded> {
        let loaded = self.file().read(&mut Files::default())?;
        ensure!(loaded.report.is_clean(), "{}", loaded.report);
        Ok(loaded)
    }
}

/// Reads the config file and the files that it names.
async fn load(file: ConfigFile) -> Result<Inputs> {
    let mut files = Files::default();
    let loaded = file.read(&mut files)?;
    Inputs::load(loaded, &Default::default(), &mut files).await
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
