//! A TCP relay between the proxy and a server, which breaks on demand.

use std::time::Duration;

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::process::free_port;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Delays each chunk from the server by this long.
    Slow(Duration),
    /// Connections stop forwarding but stay open. They do not recover when the fault is cleared.
    Silent,
    /// A connection is closed once the server has sent this many more bytes on it.
    CutAfter(usize),
}

pub struct Relay {
    pub port: u16,
    fault: watch::Sender<Fault>,
    running: Option<(AbortOnDropHandle<()>, tokio_util::sync::DropGuard)>,
}

impl Relay {
    pub async fn to(server: u16) -> Self {
        let mut relay = Self { port: free_port(), fault: watch::Sender::new(Fault::None), running: None };
        relay.start(server).await;
        relay
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    /// Closes the port and every connection.
    pub async fn stop(&mut self) {
        if let Some((accepting, _connections)) = self.running.take() {
            accepting.abort();
            drop(accepting.await);
        }
    }

    /// Starts relaying to the port `server`. Closes open connections first, as a restart would.
    pub async fn start(&mut self, server: u16) {
        self.stop().await;
        let listener = TcpListener::bind(("127.0.0.1", self.port)).await.unwrap();
        let (fault, running) = (self.fault.subscribe(), CancellationToken::new());
        let guard = running.clone().drop_guard();
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(running.clone().run_until_cancelled_owned(connect(
                    client,
                    server,
                    fault.clone(),
                )));
            }
        });
        self.running = Some((AbortOnDropHandle::new(accepting), guard));
    }
}

async fn connect(mut client: TcpStream, server: u16, fault: watch::Receiver<Fault>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", server)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
    let mut silence = fault.clone();
    tokio::select! {
        biased;
        true = async { silence.wait_for(|fault| *fault == Fault::Silent).await.is_ok() } => std::future::pending().await,
        copied = tokio::io::copy(&mut from_client, &mut to_server) => copied.map(drop),
        copied = copy_from_server(from_server, &mut to_client, fault) => copied,
    }
}

async fn copy_from_server(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    fault: watch::Receiver<Fault>,
) -> std::io::Result<()> {
    let (mut buffer, mut counted) = (vec![0; 16 << 10], 0);
    loop {
        let size = from.read(&mut buffer).await?;
        let now = *fault.borrow();
        match now {
            _ if size == 0 => return Ok(()),
            Fault::Slow(delay) => tokio::time::sleep(delay).await,
            Fault::CutAfter(limit) if counted + size > limit => {
                return to.write_all(&buffer[..limit.saturating_sub(counted)]).await;
            }
            Fault::CutAfter(_) => counted += size,
            Fault::None | Fault::Silent => counted = 0,
        }
        to.write_all(&buffer[..size]).await?;
    }
}
