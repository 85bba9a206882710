//! Ends a watch from outside, between two of its events, whatever its encoding.

use std::{pin::Pin, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, header};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Body, Response, Status, body::BoxError};

/// How long the rest of an event may take before the watch is aborted.
const PATIENCE: Duration = Duration::from_secs(3);
/// Servers flush whole events, so a stream that cannot be read is between two once it is quiet.
const QUIET: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Ending {
    /// Sent as an ERROR event, if the watch is plain JSON.
    pub status: Option<Status>,
    /// How long the client waits for the end. It gets no further event meanwhile.
    pub delay: Duration,
}

pub fn end_on(response: Response, trigger: impl Future<Output = Ending> + Send + 'static) -> Response {
    let framing = Framing::of(response.headers());
    response.map(|body| {
        let watch = Watch { body, framing, is_between: true, trigger: Box::pin(trigger), ending: None };
        let frames = futures_util::stream::unfold(Some(watch), async |watch| watch?.next().await);
        StreamBody::new(frames).boxed_unsync()
    })
}

struct Watch<F> {
    body: Body,
    framing: Framing,
    is_between: bool,
    trigger: Pin<Box<F>>,
    ending: Option<Box<(Ending, Instant)>>,
}

type Step<F> = Option<(Result<Frame<Bytes>, BoxError>, Option<Watch<F>>)>;

impl<F: Future<Output = Ending>> Watch<F> {
    async fn next(mut self) -> Step<F> {
        let deadline = match &self.ending {
            Some(ending) => ending.1,
            None => tokio::select! {
                biased;
                ending = &mut self.trigger => self.ending.insert(Box::new((ending, Instant::now() + PATIENCE))).1,
                frame = self.body.frame() => return Some((frame?.map(|frame| self.pass(frame)), Some(self))),
            },
        };
        Box::pin(self.end(deadline)).await
    }

    async fn end(mut self, deadline: Instant) -> Step<F> {
        let is_opaque = matches!(self.framing, Framing::Opaque);
        if !self.is_between {
            let wait = if is_opaque { Instant::now() + QUIET } else { deadline };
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

    fn pass(&mut self, frame: Frame<Bytes>) -> Frame<Bytes> {
        frame.map_data(|mut data| {
            if !data.is_empty() {
                let end = self.framing.last_end(&data);
                data.truncate(end.filter(|_| self.ending.is_some()).unwrap_or(data.len()));
                self.is_between = end == Some(data.len());
            }
            data
        })
    }
}

enum Framing {
    Lines,
    /// Protobuf: a length in four bytes, of which `read` have come, and then `left` more.
    Lengths {
        read: u8,
        left: usize,
    },
    /// Compressed, or CBOR.
    Opaque,
}

impl Framing {
    fn of(headers: &HeaderMap) -> Self {
        let is = |media: &[u8]| {
            headers.get(header::CONTENT_TYPE).is_some_and(|own| own.as_bytes().starts_with(media))
        };
        match headers.get(header::CONTENT_ENCODING) {
            None if is(b"application/json") => Self::Lines,
            None if is(b"application/vnd.kubernetes.protobuf") => Self::Lengths { read: 0, left: 0 },
            _ => Self::Opaque,
        }
    }

    /// Takes the next bytes, and gives the end of the last event that they complete.
    fn last_end(&mut self, data: &[u8]) -> Option<usize> {
        let (read, left) = match self {
            Self::Lines => return memchr::memrchr(b'\n', data).map(|at| at + 1),
            Self::Lengths { read, left } => (read, left),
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
    fn protobuf_events_end_in_the_same_places_however_they_are_cut() {
        let stream = [&[0, 0, 0, 2, 9, 9][..], &[0, 0, 0, 0], &[0, 0, 1, 0], &[b'\n'; 256]].concat();
        for size in 1..=stream.len() {
            let mut framing = Framing::Lengths { read: 0, left: 0 };
            for (index, chunk) in stream.chunks(size).enumerate() {
                let start = index * size;
                let expected =
                    [270, 10, 6].into_iter().find(|end| (start + 1..=start + chunk.len()).contains(end));
                assert_eq!(framing.last_end(chunk).map(|end| start + end), expected, "chunks of {size}");
            }
        }
    }
}
