//! A virtual workspace proxy for kcp. `docs/architecture.md` describes the modules, and
//! `pipeline/handle.rs` shows a whole request.

mod api;
mod app;
mod auth;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
mod cache;
mod checker;
mod cli;
mod config;
mod digest;
mod discovery;
mod exchange;
mod expression;
mod fair_semaphore;
mod files;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod log;
mod metrics;
mod pipeline;
mod policy;
mod rate;
mod replica;
mod rewrite;
mod server;
mod share;
mod socket;
mod stamp;
mod sync;
mod tls;
mod upstream;
mod workspace;

pub use cli::main;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(20_261_225);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
