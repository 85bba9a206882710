//! A watch over a WebSocket.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use futures_util::StreamExt;
use http_body_util::BodyExt;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{Role, frame::coding::CloseCode},
    },
};

use super::{Client, in_time, name};

pub const PROTOCOL: &str = "base64.binary.k8s.io";

/// A client that sends its token as a browser does.
pub fn like_a_browser(client: &Client, token: &str) -> Client {
    let token = URL_SAFE_NO_PAD.encode(token);
    client
        .with("sec-websocket-protocol", &format!("base64url.bearer.authorization.k8s.io.{token}, {PROTOCOL}"))
}

pub struct WebSocketWatch {
    pub socket: WebSocketStream<TokioIo<Upgraded>>,
    pub protocol: Option<String>,
}

impl WebSocketWatch {
    /// Adds the headers of a handshake. The key and its answer are the example of RFC 6455.
    pub fn upgrading(client: &Client) -> Client {
        let client = client.http1().with("connection", "Upgrade").with("upgrade", "websocket");
        let client = client.with("sec-websocket-version", "13").with("origin", "https://localhost");
        client.with("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==")
    }

    pub async fn open(client: &Client, path: &str) -> Self {
        let response = Self::upgrading(client).open("GET", path, Vec::new()).await.unwrap();
        if response.status() != 101 {
            panic!(
                "{path}: {} {:?}",
                response.status(),
                response.into_body().collect().await.unwrap().to_bytes()
            );
        }
        assert_eq!(response.headers()["sec-websocket-accept"], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
        let protocol =
            response.headers().get("sec-websocket-protocol").map(|it| it.to_str().unwrap().to_owned());
        let upgraded = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        Self { socket: WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await, protocol }
    }

    /// Asserts that the next message is the event `"<TYPE> <name>"` and nothing more, and returns its object.
    pub async fn expect(&mut self, expected: &str) -> Value {
        let message = in_time(expected, self.socket.next()).await.expect("the watch ended").unwrap();
        let Message::Text(text) = message else { panic!("{message:?} is not {expected}") };
        let mut event: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(format!("{} {}", event["type"].as_str().unwrap(), name(&event["object"])), expected);
        event["object"].take()
    }

    /// Skips the remaining events.
    pub async fn close_code(mut self) -> CloseCode {
        loop {
            let message = in_time("the close", self.socket.next()).await.expect("it ended without a close");
            if let Message::Close(frame) = message.unwrap() {
                return frame.unwrap().code;
            }
        }
    }
}
