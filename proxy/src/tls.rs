//! Certificates and keys, read and verified as Go's crypto/tls and crypto/x509 do it. rustls's own verifier
//! follows the rules for public web sites, which refuse much of what clusters use.

mod certificate;
mod key_pair;
mod path_rules;
mod roots;
mod server_verifier;
mod signature;

pub use certificate::{parse, pem_certificates};
pub use key_pair::{key_pair, public_keys};
pub use path_rules::Usage;
pub use roots::Roots;
pub use server_verifier::{ServerVerifier, verify_name};
pub use signature::{schemes, verify_tls12, verify_tls13};
