//! The proxy in kcp-front-proxy's place, with that program's flags and files.

mod authentication;
mod callers;
mod differences;
mod differential;
mod installation;
mod installers;
mod other_servers;
mod tenants;

pub use self::{authentication::*, differential::*, installers::*, other_servers::*};
