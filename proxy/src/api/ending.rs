//! Ends a watch response early, at a boundary between two events, in any encoding.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, header};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Body, Response, Status, body::BoxError};
use crate::sync::Seldom;

/// How long to wait for the rest of a partly sent event. After that, the watch is aborted.
const EVENT_TIMEOUT: Duration = Duration::from_secs(3);
/// In an encoding that the proxy cannot parse, a pause this long is taken as the end of an event, since
/// servers flush complete events.
const QUIET_PERIOD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Ending {
    /// The status to send as a last ERROR event. It is sent only if the watch is uncompressed JSON.
    pub status: Option<Status>,
    /// How long to wait before the response ends. The client gets no further events meanwhile.
    pub delay: Duration,
}

/// Wraps a watch's response, so that it ends at an event boundary once `trigger` completes.
pub fn end_on(response: Response, trigger: impl Future<Output = Ending> + Send + 'static) -> Response {
    let framing = Framing::of(response.headers());
    response.map(|body| {
        let watch = Watch {
            body,
            framing,
            is_at_boundary: true,
            trigger: Seldom::new(Box::pin(trigger)),
            ending: None,
        };
        let frames = futures_util::stream::unfold(Some(watch), async |watch| watch?.next().await);
        StreamBody::new(frames).boxed_unsync()
    })
}

struct Watch<F> {
    body: Body,
    framing: Framing,
    is_at_boundary: bool,
    trigger: Seldom<F>,
    /// Set once `trigger` has completed: its result, and the deadline for the current event.
    ending: Option<Box<(Ending, Instant)>>,
}

type Step<F> = Option<(Result<Frame<Bytes>, BoxError>, Option<Watch<F>>)>;

impl<F: Future<Output = Ending>> Watch<F> {
    async fn next(mut self) -> Step<F> {
        let deadline = match &self.ending {
            Some(ending) => ending.1,
            None => tokio::select! {
                biased;
                ending = &mut self.trigger => self.ending.insert(Box::new((ending, Instant::now() + EVENT_TIMEOUT))).1,
                frame = self.body.frame() => return Some((frame?.map(|frame| self.pass(frame)), Some(self))),
            },
        };
        Box::pin(self.end(deadline)).await
    }

    async fn end(mut self, deadline: Instant) -> Step<F> {
        let is_opaque = matches!(self.framing, Framing::Opaque);
        if !self.is_at_boundary {
            let wait = if is_opaque { Instant::now() + QUIET_PERIOD } else { deadline };
            match timeout_at(wait, self.body.frame()).await {
                Ok(frame) if Instant::now() < deadline => {
                    return Some((frame?.map(|frame| self.pass(frame)), Some(self)));
                }
                Err(_) if is_opaque => {}
                _ => return Some((Err("the watch was aborted inside an event".into()), None)),
            }
        }
        let (Ending { status, delay }, _) = *self.ending?;
        drop(self.body);
        sleep(delay).await;
        let status = status.filter(|_| matches!(self.framing, Framing::Lines))?;
        Some((Ok(Frame::data(status.to_event().into())), None))
    }

    /// Tracks the event boundaries in `frame`. Once the watch is ending, cuts it after its last complete
    /// event.
    fn pass(&mut self, frame: Frame<Bytes>) -> Frame<Bytes> {
        frame.map_data(|mut data| {
            if !data.is_empty() {
                let end = self.framing.last_boundary(&data);
                data.truncate(end.filter(|_| self.ending.is_some()).unwrap_or(data.len()));
                self.is_at_boundary = end == Some(data.len());
            }
            data
        })
    }
}

/// How the events of a watch are delimited.
enum Framing {
    /// JSON: a newline follows each event.
    Lines,
    /// Protobuf: a four-byte length precedes each event. `read` counts the bytes of the length seen so far.
    /// Once it is 4, `left` is the number of bytes that remain of the event.
    LengthPrefixed { read: u8, left: usize },
    /// A compressed or CBOR stream, in which the proxy cannot find the boundaries.
    Opaque,
}

impl Framing {
    fn of(headers: &HeaderMap) -> Self {
        let is = |media: &[u8]| {
            headers.get(header::CONTENT_TYPE).is_some_and(|own| own.as_bytes().starts_with(media))
        };
        match headers.get(header::CONTENT_ENCODING) {
            None if is(b"application/json") => Self::Lines,
            None if is(b"application/vnd.kubernetes.protobuf") => Self::LengthPrefixed { read: 0, left: 0 },
            _ => Self::Opaque,
        }
    }

    /// Consumes the next bytes, and returns the offset in them at which their last complete event ends.
    fn last_boundary(&mut self, data: &[u8]) -> Option<usize> {
        let (read, left) = match self {
            Self::Lines => return memchr::memrchr(b'\n', data).map(|at| at + 1),
            Self::LengthPrefixed { read, left } => (read, left),
            Self::Opaque => return None,
        };
        let (mut at, mut end) = (0, None);
        while at < data.len() {
            if *read < 4 {
                (*read, *left, at) = (*read + 1, *left << 8 | usize::from(data[at]), at + 1);
            } else {
                let taken = (*left).min(data.len() - at);
                (*left, at) = (*left - taken, at + taken);
            }
            if (*read, *left) == (4, 0) {
                (*read, end) = (0, Some(at));
            }
        }
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protobuf_event_boundaries_do_not_depend_on_chunk_size() {
        let stream = [&[0, 0, 0, 2, 9, 9][..], &[0, 0, 0, 0], &[0, 0, 1, 0], &[b'\n'; 256]].concat();
        for size in 1..=stream.len() {
            let mut framing = Framing::LengthPrefixed { read: 0, left: 0 };
            for (index, chunk) in stream.chunks(size).enumerate() {
                let start = index * size;
                let expected =
                    [270, 10, 6].into_iter().find(|end| (start + 1..=start + chunk.len()).contains(end));
                assert_eq!(framing.last_boundary(chunk).map(|end| start + end), expected, "chunks of {size}");
            }
        }
    }
}
