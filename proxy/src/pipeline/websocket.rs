//! Sends a watch that the proxy has written over a WebSocket, one event to a message.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header, request::Parts};
use http_body_util::BodyExt;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncWriteExt, time::timeout};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        handshake::derive_accept_key,
        protocol::{
            CloseFrame, Role, WebSocketConfig,
            frame::{
                FrameHeader,
                coding::{CloseCode, Data, OpCode},
            },
        },
    },
};

use crate::{
    api::{
        Body, Status,
        body::{BoxError, Pieces},
    },
    auth::{TOKEN_PROTOCOL, is_websocket, websocket_protocols},
    rewrite::{MAX_OBJECT_BYTES, Malformed},
};

/// A watch's client has nothing to send but pings and a close.
const MAX_RECEIVED_BYTES: usize = 64 << 10;
const READ_BUFFER: usize = 128;
/// How long the client has to confirm the close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// What the response needs to know of a request for a WebSocket.
pub struct Handshake {
    /// `None` if the request lacks a key, or is for another version of the protocol.
    accept: Option<HeaderValue>,
    protocol: Option<HeaderValue>,
    /// Whether its only subprotocol is its token, which the response must not repeat.
    has_only_a_token: bool,
}

impl Handshake {
    /// `None` unless the request asks for a WebSocket.
    pub fn of(Parts { method, headers, .. }: &Parts) -> Option<Box<Self>> {
        (method == Method::GET && is_websocket(headers)).then_some(())?;
        let is_known = headers.get(header::SEC_WEBSOCKET_VERSION).is_some_and(|version| version == "13");
        let key = headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| is_known);
        let protocol = websocket_protocols(headers).find(|name| !name.starts_with(TOKEN_PROTOCOL));
        let has_token = websocket_protocols(headers).any(|name| name.starts_with(TOKEN_PROTOCOL));
        Some(Box::new(Self {
            has_only_a_token: has_token && protocol.is_none() && !headers.contains_key(header::AUTHORIZATION),
            accept: key.and_then(|key| derive_accept_key(key.as_bytes()).try_into().ok()),
            protocol: protocol.filter(|name| !name.is_empty()).and_then(|name| name.try_into().ok()),
        }))
    }

    /// Turns the head of a watch's response into the one that accepts the WebSocket.
    pub fn accept(self, code: &mut StatusCode, headers: &mut HeaderMap) -> Result<(), Status> {
        if self.has_only_a_token {
            let message = "a token in Sec-WebSocket-Protocol needs another subprotocol beside it";
            return Err(Status::new(StatusCode::UNAUTHORIZED, message));
        }
        let message = "a WebSocket needs Sec-WebSocket-Key, and Sec-WebSocket-Version: 13";
        headers
            .insert(header::SEC_WEBSOCKET_ACCEPT, self.accept.ok_or_else(|| Status::bad_request(message))?);
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        headers.extend(self.protocol.map(|name| (header::SEC_WEBSOCKET_PROTOCOL, name)));
        *code = StatusCode::SWITCHING_PROTOCOLS;
        Ok(())
    }
}

/// Sends the lines of `events` until they end or the client closes the WebSocket.
pub async fn serve(upgrade: OnUpgrade, events: Body) {
    let Ok(upgraded) = upgrade.await else { return };
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER)
        .max_frame_size(Some(MAX_RECEIVED_BYTES))
        .max_message_size(Some(MAX_RECEIVED_BYTES));
    let mut socket = Socket::from_raw_socket(TokioIo::new(upgraded), Role::Server, Some(config)).await;
    let code = if relay(&mut socket, events).await.is_ok() { CloseCode::Normal } else { CloseCode::Error };
    let close = async {
        // It fails if the client has closed first.
        drop(socket.close(Some(CloseFrame { code, reason: Default::default() })).await);
        while let Some(Ok(_)) = socket.next().await {}
        socket.get_mut().shutdown().await
    };
    drop(Box::pin(timeout(CLOSE_TIMEOUT, close)).await);
}

async fn relay(socket: &mut Socket, mut events: Body) -> Result<(), BoxError> {
    let mut messages = Messages::default();
    loop {
        let frame = tokio::select! {
            frame = events.frame() => frame,
            // Reading also answers pings and a close.
            received = socket.next() => match received {
                Some(Ok(_)) => continue,
                _ => return Ok(()),
            },
        };
        let Some(frame) = frame.transpose()? else { return Ok(()) };
        let mut out = messages.push(frame.into_data().unwrap_or_default())?;
        // A pong that is partly written must not be interrupted.
        socket.flush().await?;
        while let Some(bytes) = out.next_frame() {
            socket.get_mut().write_all(&bytes).await?;
        }
        socket.get_mut().flush().await?;
    }
}

/// Frames each line as one text message. tungstenite would copy a large event for each of its watchers,
/// and some clients cannot join fragments, so only the header is its work.
#[derive(Default)]
struct Messages {
    /// The parts of a line that is not complete yet, and their length.
    line: Vec<Bytes>,
    length: usize,
}

impl Messages {
    /// Returns the messages that `data` completes.
    fn push(&mut self, mut data: Bytes) -> Result<Pieces, BoxError> {
        let mut out = Pieces::default();
        while !data.is_empty() {
            let end = memchr::memchr(b'\n', &data);
            let part = data.split_to(end.map_or(data.len(), |end| end + 1));
            self.length += part.len();
            self.line.push(part);
            if self.length > MAX_OBJECT_BYTES {
                return Err(Malformed::TooLarge.into());
            }
            if end.is_some() {
                let Self { line, length } = std::mem::take(self);
                let header = FrameHeader { opcode: OpCode::Data(Data::Text), ..FrameHeader::default() };
                header.format(length as u64, &mut out.buffer)?;
                line.iter().for_each(|part| out.share(part, 0..part.len()));
            }
        }
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio_tungstenite::tungstenite::{Message, WebSocket};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn each_line_is_one_message_whatever_the_chunks(
            lengths in prop::collection::vec(prop_oneof![0..200_usize, 30_000..40_000_usize], 0..5),
            chunk in prop_oneof![50..300_usize, 8_000..100_000_usize],
        ) {
            let lines: Vec<String> = lengths.iter().map(|length| "é".repeat(*length) + "\n").collect();
            let (mut messages, stream) = (Messages::default(), lines.concat() + "incomplete");
            let framed = stream.as_bytes().chunks(chunk).flat_map(|it| messages.push(it.to_vec().into()).unwrap().into_vec());
            let mut client = WebSocket::from_raw_socket(std::io::Cursor::new(framed.collect::<Vec<_>>()), Role::Client, None);
            let received: Vec<Message> = std::iter::from_fn(|| client.read().ok()).collect();
            prop_assert_eq!(received, lines.into_iter().map(Message::text).collect::<Vec<_>>());
        }
    }
}
