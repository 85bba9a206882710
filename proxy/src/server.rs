//! The listeners: the API port, the admission webhook's port and the admin port.

pub mod admin;
pub mod listener;
pub mod probes;
pub mod state;
mod status;
mod timeouts;
mod webhook;
