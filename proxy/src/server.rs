//! The listeners: the API port, the admission webhook's port and the admin port.

pub mod admin;
pub mod listener;
pub mod probes;
mod request_body;
pub mod state;
mod status;
mod timeouts;
mod webhook;
