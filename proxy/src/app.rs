//! Wires the proxy together and runs its listeners.

pub mod inputs;
mod reload;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::Context;
use inputs::{ConfigFile, Inputs};
use reload::Reloader;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};

use crate::{
    config::{Config, LogFormat},
    files::Files,
    log,
    server::{
        admin,
        listener::{self, Port},
    },
};

/// Serves until SIGINT or SIGTERM.
pub async fn run(file: ConfigFile) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let hangup = signal(SignalKind::hangup())?;
    let mut files = Files::default();
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let (loaded, no_backends) = (file.read(&mut files)?, Default::default());
    let inputs = tokio::select! {
        inputs = Inputs::load_to_serve(loaded, &no_backends, &mut files) => inputs?,
        () = signalled() => return Ok(()),
    };
    let config = &inputs.loaded.config;
    log::use_json(config.log.format == LogFormat::Json);
    // Container runtimes often allow only 1,024 open files. Raise the limit, as Go programs do.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let listener = bind(&config.listen.address).context("listen.address")?;
    let admin_listener = match &config.admin {
        Some(admin) => Some(bind(&admin.address).context("admin.address")?),
        // The default port is optional, so that a second instance on the machine still starts.
        None => bind(admin::DEFAULT_ADDRESS)
            .inspect_err(|error| tracing::warn!("no admin port: {error:#}; set admin.address"))
            .ok(),
    };
    let webhook_listener = match &config.admission.webhook {
        Some(webhook) => Some(bind(&webhook.address).context("admission.webhook.address")?),
        None => None,
    };
    let address = listener.local_addr()?;
    let reloader = Reloader::start(file, files, inputs, address)?;
    let pipeline = reloader.admin.pipeline.clone();

    tokio::spawn(reloader.admin.probes.clone().run(pipeline.clone()));
    if let Some(listener) = admin_listener {
        tracing::info!("admin on http://{}", listener.local_addr()?);
        tokio::spawn(admin::serve(reloader.admin.clone(), listener));
    }
    if let Some(listener) = webhook_listener {
        tracing::info!("admission webhook on https://{}", listener.local_addr()?);
        pipeline.tasks.spawn(listener::serve(
            pipeline.clone(),
            listener,
            Port::Webhook,
            reloader.tls.clone(),
        ));
    }
    pipeline.tasks.spawn(listener::serve(pipeline.clone(), listener, Port::Api, reloader.tls.clone()));
    reloader.spawn(hangup)?;
    tracing::info!("serving on https://{address}");

    signalled().await;
    tokio::select! {
        () = pipeline.shut_down() => {}
        () = signalled() => {}
    }
    Ok(())
}

fn bind(address: &str) -> anyhow::Result<TcpListener> {
    let address: SocketAddr = Config::socket_address(address).map_err(anyhow::Error::msg)?;
    let listen = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // The backlog is large because all clients reconnect at once after a restart.
        socket.listen(4096)
    };
    // `[::]` stands for every interface, also on a kernel without IPv6.
    let lacks_ipv6 = address.ip() == Ipv6Addr::UNSPECIFIED && TcpSocket::new_v6().is_err();
    let address = if lacks_ipv6 { (Ipv4Addr::UNSPECIFIED, address.port()).into() } else { address };
    listen(address).with_context(|| format!("cannot listen on {address}"))
}
