//! Reads the response bodies that the proxy parses.

use std::{io::Write, time::Duration};

use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures_util::FutureExt;
use http::{
    HeaderMap, HeaderValue,
    header::{CONTENT_ENCODING, WARNING},
};
use http_body::Body as _;
use http_body_util::BodyExt;

use super::{Error, with_causes, with_timeout};
use crate::{
    api::{Body, body},
    rewrite::{ListMeta, ListPart, ListSplitter, MAX_OBJECT_BYTES, Malformed, Split},
};

/// The longest wait for a body's next bytes. It does not apply to watches, which may be idle.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How many compressed bytes are decoded at once. Deflate expands data at most a thousandfold, so this bounds
/// the size of a decoded chunk.
const GZIP_STEP: usize = 4 << 10;
const BATCH_BYTES: usize = 128 << 10;

/// A response body, decompressed if necessary. The proxy never asks for gzip, but another proxy in between
/// may apply it.
pub struct Chunks {
    body: Body,
    gzip: Option<Box<MultiGzDecoder<Vec<u8>>>>,
    compressed: Bytes,
    /// Decoded bytes that come before the rest of `body`.
    buffered: Bytes,
    /// The response's `Warning` headers.
    pub warnings: Box<[HeaderValue]>,
}

impl From<Bytes> for Chunks {
    fn from(buffered: Bytes) -> Self {
        Self { body: body::empty(), gzip: None, compressed: Bytes::new(), buffered, warnings: Box::default() }
    }
}

impl Chunks {
    pub fn new(headers: &HeaderMap, body: Body) -> Self {
        let gzipped = headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip");
        Self {
            body,
            gzip: gzipped.then(|| Box::new(MultiGzDecoder::new(Vec::new()))),
            compressed: Bytes::new(),
            buffered: Bytes::new(),
            warnings: headers.get_all(WARNING).iter().cloned().collect(),
        }
    }

    /// Keeps `guard` until the body is dropped.
    pub fn with_guard(self, guard: impl Send + 'static) -> Self {
        Self { body: body::guarded(self.body, guard), ..self }
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        if !self.buffered.is_empty() {
            return Ok(Some(self.buffered.split_to(self.buffered.len().min(BATCH_BYTES))));
        }
        loop {
            if let Some(decoder) = self.gzip.as_mut().filter(|_| !self.compressed.is_empty()) {
                let step = self.compressed.split_to(self.compressed.len().min(GZIP_STEP));
                let decoded = decoder.write_all(&step).and_then(|()| decoder.flush());
                decoded.map_err(|error| Malformed::Syntax(format!("gzip: {error}")))?;
                return Ok(Some(std::mem::take(decoder.get_mut()).into()));
            }
            let Some(frame) = self.body.frame().await else {
                // Some bodies must not be polled again after their end.
                self.body = body::empty();
                return Ok(None);
            };
            let frame = frame
                .map_err(|error| Error::Broken(format!("the answer was cut: {}", with_causes(&*error))))?;
            match frame.into_data() {
                Ok(data) if self.gzip.is_some() => self.compressed = data,
                Ok(data) => return Ok(Some(data)),
                Err(_trailers) => {}
            }
        }
    }

    /// Reads the complete body, which may be as large as one object.
    pub async fn collect(self) -> Result<Bytes, Error> {
        self.collect_up_to(MAX_OBJECT_BYTES).await
    }

    pub async fn collect_up_to(mut self, limit: usize) -> Result<Bytes, Error> {
        self.buffer_up_to(limit).await?.ok_or(Malformed::TooLarge.into())
    }

    /// Returns the complete body, unless it is larger than `limit`. Either way, all of it can still be read.
    pub async fn buffer_up_to(&mut self, limit: usize) -> Result<Option<Bytes>, Error> {
        let mut bytes = Vec::new();
        self.buffered = loop {
            let Some(chunk) = with_timeout(IDLE_TIMEOUT, self.next()).await? else { break bytes.into() };
            if bytes.is_empty()
                && self.body.is_end_stream()
                && self.compressed.is_empty()
                && self.buffered.is_empty()
            {
                break chunk;
            }
            bytes.extend_from_slice(&chunk);
            if bytes.len() > limit {
                break [&bytes[..], &self.buffered].concat().into();
            }
        };
        Ok((self.buffered.len() <= limit).then(|| self.buffered.clone()))
    }
}

/// Reads a list's parts or a watch's events as they arrive.
pub struct Reader<S> {
    chunks: Chunks,
    splitter: S,
}

impl<S: Split> Reader<S> {
    pub fn new(chunks: Chunks) -> Self {
        Self { chunks, splitter: S::default() }
    }

    /// Returns the next parts of a list, or `None` once the list is complete.
    pub async fn next(&mut self) -> Result<Option<Vec<S::Part>>, Error> {
        let Some(mut parts) = with_timeout(IDLE_TIMEOUT, self.wait()).await? else { return Ok(None) };
        // Adds the chunks that have already arrived, so that the caller can send them on in one write.
        let mut size = 0;
        while size < BATCH_BYTES
            && let Some(chunk) = self.chunks.next().now_or_never().transpose()?.flatten()
        {
            size += chunk.len();
            self.splitter.push(chunk, &mut parts)?;
        }
        Ok(Some(parts))
    }

    /// Like `next`, but with no timeout, for watches. It is cancel safe.
    pub async fn wait(&mut self) -> Result<Option<Vec<S::Part>>, Error> {
        let mut parts = Vec::new();
        while parts.is_empty() {
            let Some(chunk) = self.chunks.next().await? else {
                self.splitter.finish()?;
                return Ok(None);
            };
            self.splitter.push(chunk, &mut parts)?;
        }
        Ok(Some(parts))
    }
}

impl Reader<ListSplitter> {
    /// Reads a list, or its first page, and returns only its revision.
    pub async fn revision(mut self) -> Result<u64, Error> {
        let mut revision = None;
        while let Some(parts) = self.next().await? {
            for part in parts {
                if let ListPart::Field(key, raw) = part
                    && key == "metadata"
                {
                    revision = Some(ListMeta::parse(&raw)?.revision);
                }
            }
        }
        Ok(revision.ok_or(Malformed::Field("a list's metadata"))?)
    }
}
