//! Limits the time and memory of evaluation.
//!
//! The counters are thread-local: each `Activation` has its own thread, and the interpreter passes no
//! state to the functions that it calls.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// For all expressions of one request together.
const TIME: Duration = Duration::from_secs(2);
/// For all strings, lists and maps that one expression builds, including those that it has dropped.
const MEMORY: usize = 64 << 20;

thread_local! {
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
    static CHARGED: Cell<usize> = const { Cell::new(0) };
}

pub fn start_clock() {
    DEADLINE.set(Some(Instant::now() + TIME));
}

pub fn reset_memory() {
    CHARGED.set(0);
}

/// Counts bytes against the memory limit. Call it before building a value that may dwarf its inputs.
pub fn charge(bytes: usize) -> Result<(), String> {
    CHARGED.set(CHARGED.get().saturating_add(bytes));
    check()
}

/// Fails once either limit is exceeded.
pub fn check() -> Result<(), String> {
    if CHARGED.get() > MEMORY {
        return Err(format!("the expression built more than {} MiB of values", MEMORY >> 20));
    }
    if DEADLINE.get().is_some_and(|deadline| Instant::now() >= deadline) {
        return Err(format!("the rules took more than {TIME:?}"));
    }
    Ok(())
}
