//! The conformance suite: real clients, through the real binary, on real servers.
//! It is a part of the `e2e` target, whose servers it shares.

pub mod chaos;
pub mod conformance;
pub mod informers;
