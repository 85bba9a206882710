//! Output that is gathered from bytes of its own, and from slices that other responses share.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;

/// A shorter slice is copied, which costs less than a frame of its own.
const MIN_SHARED: usize = 8 << 10;
/// A shared slice is sent in frames of this size, so that a slow reader's progress shows.
const FRAME_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Pieces {
    frames: VecDeque<Bytes>,
    /// The bytes in `frames`.
    framed: usize,
    /// What follows `frames`.
    pub buffer: Vec<u8>,
}

impl Pieces {
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    #[inline]
    pub fn share(&mut self, bytes: &Bytes, range: Range<usize>) {
        if range.len() < MIN_SHARED {
            return self.push(&bytes[range]);
        }
        self.framed += self.buffer.len() + range.len();
        self.frames.extend((!self.buffer.is_empty()).then(|| std::mem::take(&mut self.buffer).into()));
        let frame = |start: usize| bytes.slice(start..range.end.min(start + FRAME_BYTES));
        self.frames.extend(range.clone().step_by(FRAME_BYTES).map(frame));
    }

    /// Moves `other` to the end, without copying what it shares.
    pub fn append(&mut self, mut other: Self) {
        while let Some(frame) = other.frames.pop_front() {
            self.share(&frame, 0..frame.len());
        }
        self.push(&other.buffer);
    }

    pub fn len(&self) -> usize {
        self.framed + self.buffer.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn next_frame(&mut self) -> Option<Bytes> {
        let frame = self.frames.pop_front().inspect(|frame| self.framed -= frame.len());
        frame.or_else(|| (!self.buffer.is_empty()).then(|| std::mem::take(&mut self.buffer).into()))
    }

    pub fn into_vec(self) -> Vec<u8> {
        if self.frames.is_empty() {
            return self.buffer;
        }
        let parts: Vec<&[u8]> = self.frames.iter().map(AsRef::as_ref).chain([&*self.buffer]).collect();
        parts.concat()
    }
}

impl From<Vec<u8>> for Pieces {
    fn from(buffer: Vec<u8>) -> Self {
        Self { buffer, ..Self::default() }
    }
}

impl From<String> for Pieces {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Bytes> for Pieces {
    fn from(bytes: Bytes) -> Self {
        let mut pieces = Self::default();
        pieces.share(&bytes, 0..bytes.len());
        pieces
    }
}
