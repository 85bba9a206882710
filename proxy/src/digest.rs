//! Hashes that are the same on every instance and in every release.

use aws_lc_rs::digest::{SHA256, digest};

pub type Digest = [u8; 32];

/// Returns the SHA-256 of `parts`. Each is prefixed with its length, so that different splits of the same
/// bytes have different digests.
pub fn of<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> Digest {
    // Hashing one buffer is faster than updating the hash with each part.
    let mut all = Vec::with_capacity(512);
    for part in parts {
        all.extend_from_slice(&(part.as_ref().len() as u64).to_be_bytes());
        all.extend_from_slice(part.as_ref());
    }
    digest(&SHA256, &all).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Returns the first 64 bits of `of(parts)`.
pub fn short<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = of(parts);
    u64::from_be_bytes([a, b, c, d, e, f, g, h])
}
