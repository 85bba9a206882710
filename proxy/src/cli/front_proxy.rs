//! `vwproxy front-proxy`, which is also what the binary does under the name `kcp-front-proxy`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{check, load, print};
use crate::{
    app::{self, inputs::ConfigFile},
    config::{FrontProxyFlags, Overrides},
    files::Files,
    server::state::yaml,
};

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    version,
    display_name = "vwproxy",
    after_help = "These flags are accepted and have no effect: -v, --vmodule, --log-flush-frequency, --profiler-address, \
        --root-directory, --cert-dir, --service-account-lookup and --requestheader-uid-headers. Any other flag of \
        kcp-front-proxy is refused."
)]
pub struct FrontProxyArgs {
    /// A config file that adds replicas, Shares and policies
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Do not serve: try each server and permission, as `vwproxy check` does
    #[arg(long)]
    check: bool,
    /// Do not serve: print the config that the other flags stand for
    #[arg(long, conflicts_with_all = ["check", "config"])]
    print_config: bool,
    #[command(flatten)]
    flags: Box<FrontProxyFlags>,
}

/// The process's arguments, with the command put in if the binary runs as `kcp-front-proxy`.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments
        .first()
        .and_then(|program| Path::new(program).file_name())
        .is_some_and(|name| name == "kcp-front-proxy")
    {
        arguments.splice(..1, ["vwproxy".into(), "front-proxy".into()]);
    }
    arguments
}

impl FrontProxyArgs {
    pub fn serves(&self) -> bool {
        !self.check && !self.print_config
    }

    pub async fn run(self) -> Result<()> {
        if self.print_config {
            return print(&yaml(
                &self.flags.to_document(&Files::default().read(&self.flags.mapping_file)?)?,
            )?);
        }
        let file =
            ConfigFile { path: self.config, overrides: Overrides::default(), front_proxy: Some(self.flags) };
        if self.check { check::run(load(file).await?).await } else { app::run(file).await }
    }
}
