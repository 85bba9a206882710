//! Wrappers that turn many small reads and writes into a few system calls.
//! Neither keeps a buffer while it is idle.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::sync::lock;

/// Four full TLS records.
const BATCH_BYTES: usize = 64 << 10;

/// Reads from the socket in large batches, since rustls asks for only 4 KB at a time.
pub struct ReadAhead<T> {
    inner: T,
    ahead: BytesMut,
}

/// A stream that buffers writes and ignores flushes, like `TCP_CORK`. h2 flushes after each DATA frame, which
/// would cost a system call each. `Cork::pull` does the real flush.
pub struct Corked<T>(Arc<Mutex<WriteBuffer<T>>>);

/// The handle that flushes a `Corked` stream.
pub struct Cork<T>(Arc<Mutex<WriteBuffer<T>>>);

struct WriteBuffer<T> {
    inner: T,
    out: Vec<u8>,
    written: usize,
    needs_flush: bool,
    has_read: bool,
}

impl<T> ReadAhead<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, ahead: BytesMut::new() }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAhead<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { inner, ahead } = &mut *self;
        if ahead.is_empty() {
            ahead.reserve(BATCH_BYTES);
            let Poll::Ready(read) = tokio_util::io::poll_read_buf(Pin::new(inner), cx, ahead) else {
                *ahead = BytesMut::new();
                return Poll::Pending;
            };
            read?;
        }
        let length = ahead.len().min(out.remaining());
        out.put_slice(&ahead[..length]);
        ahead.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadAhead<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}

pub fn corked<T>(inner: T) -> (Corked<T>, Cork<T>) {
    let buffer = WriteBuffer { inner, out: Vec::new(), written: 0, needs_flush: false, has_read: false };
    let buffer = Arc::new(Mutex::new(buffer));
    (Corked(buffer.clone()), Cork(buffer))
}

impl<T: AsyncWrite + Unpin> Cork<T> {
    /// Writes out the buffered bytes. Call this after each poll of the HTTP/2 connection. It returns `Ready`
    /// only with an error.
    pub fn pull(&self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let mut buffer = lock(&self.0);
        let was_full = buffer.out.len() >= BATCH_BYTES;
        if let Err(error) = ready!(buffer.flush(cx)) {
            return Poll::Ready(error);
        }
        buffer.out = Vec::new();
        // The connection may have stopped writing because the buffer was full, so it must be polled again.
        if was_full {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Returns whether any read has completed since the last call.
    pub fn has_read(&self) -> bool {
        std::mem::take(&mut lock(&self.0).has_read)
    }
}

impl<T: AsyncWrite + Unpin> WriteBuffer<T> {
    fn flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.out.len() {
            match ready!(Pin::new(&mut self.inner).poll_write(cx, &self.out[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => (self.written, self.needs_flush) = (self.written + written, true),
            }
        }
        if self.needs_flush {
            ready!(Pin::new(&mut self.inner).poll_flush(cx))?;
        }
        self.out.clear();
        (self.written, self.needs_flush) = (0, false);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Corked<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut buffer = lock(&self.0);
        let read = Pin::new(&mut buffer.inner).poll_read(cx, out);
        buffer.has_read |= read.is_ready();
        read
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Corked<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut buffer = lock(&self.0);
        if buffer.out.len() >= BATCH_BYTES {
            ready!(buffer.flush(cx))?;
        }
        let before = buffer.out.len();
        buffer.out.reserve_exact(BATCH_BYTES - before);
        for slice in slices {
            let room = BATCH_BYTES - buffer.out.len();
            buffer.out.extend_from_slice(&slice[..slice.len().min(room)]);
        }
        Poll::Ready(Ok(buffer.out.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut buffer = lock(&self.0);
        ready!(buffer.flush(cx))?;
        Pin::new(&mut buffer.inner).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, pin::pin};

    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(64))]

        /// The writer never shuts down, so its last bytes arrive only if `Cork::pull` sends them.
        #[test]
        fn every_byte_arrives_in_order_whatever_the_sizes(
            lengths in prop::collection::vec(1..100_000_usize, 1..6),
            pipe in 100..200_000_usize,
        ) {
            let pieces: Vec<Vec<u8>> = lengths.iter().map(|length| (0..*length).map(|at| (at % 251) as u8).collect()).collect();
            let (near, far) = duplex(pipe);
            let ((mut writer, cork), mut got) = (corked(near), vec![0; lengths.iter().sum()]);
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            let sent = pieces.concat();
            runtime.spawn(async move {
                let mut writing = pin!(async {
                    for piece in &pieces {
                        writer.write_all(piece).await.unwrap();
                    }
                    std::future::pending::<()>().await;
                });
                poll_fn(|cx| {
                    assert!(writing.as_mut().poll(cx).is_pending());
                    cork.pull(cx)
                }).await
            });
            let reading = async { tokio::time::timeout(std::time::Duration::from_secs(1), ReadAhead::new(far).read_exact(&mut got)).await };
            runtime.block_on(reading).expect("bytes were held back").unwrap();
            prop_assert!(got == sent);
        }
    }
}
