//! Small additions to the standard library's locks and futures.

use std::{
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::task::AtomicWaker;

/// Locks a mutex even if it is poisoned, so that one panic does not fail all later requests.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A future that is polled only after it was woken itself. A watch's task would otherwise poll all its
/// timers and channels for every event.
pub struct Seldom<F: ?Sized> {
    woken: Arc<Woken>,
    future: Pin<Box<F>>,
}

struct Woken {
    is_set: AtomicBool,
    task: AtomicWaker,
}

impl<F: ?Sized> Seldom<F> {
    pub fn new(future: Pin<Box<F>>) -> Self {
        Self { woken: Arc::new(Woken { is_set: true.into(), task: AtomicWaker::new() }), future }
    }
}

impl<F: Future + ?Sized> Future for Seldom<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.woken.task.register(cx.waker());
        if !self.woken.is_set.swap(false, SeqCst) {
            return Poll::Pending;
        }
        let waker = Waker::from(self.woken.clone());
        self.future.as_mut().poll(&mut Context::from_waker(&waker))
    }
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, SeqCst);
        self.task.wake();
    }
}
