//! Certificates and keys from the `openssl` command, which also makes the odd ones that rcgen cannot.

use std::{process::Command, sync::LazyLock};

use tempfile::TempDir;

use super::{pki::Pair, process::run, scene::unique};

/// The name that a leaf has unless its description gives others.
pub const HOST: &str = "api.kcp.test";

/// A leaf with its intermediates and its key, and the certificate to trust.
pub struct Chain {
    pub root: String,
    pub pair: Pair,
}

impl Chain {
    /// Makes the certificates that `description` lists from the root down, with ` > ` between them. Each is a
    /// list of words:
    ///
    /// - `rsa:BITS`, `P-384`, `ed25519` and the like choose the key, which is P-256 otherwise.
    /// - `name=value` adds an extension, and `ca` is short for the one that makes a CA.
    /// - `v1` makes a certificate of version 1, and `nameless` a leaf with no alternative name.
    /// - A word that starts with `-` is a flag, with a `=` before its value.
    pub async fn new(description: &str) -> Self {
        let (dir, levels) = (TempDir::new().unwrap(), Vec::from_iter(description.split(" > ")));
        let mut certificates = Vec::new();
        for (index, words) in levels.iter().enumerate() {
            let mut flags = flags(words, index == levels.len() - 1);
            if let Some(issuer) = index.checked_sub(1) {
                flags += &format!(" -CA {issuer}.crt -CAkey {issuer}.key");
            }
            let subject = format!("/CN={}/O=team", unique("name"));
            let request = format!("req -x509 -config /dev/null -nodes -keyout {index}.key -subj {subject}");
            certificates.push(openssl(&dir, &format!("{request} {flags}")).await);
            std::fs::write(dir.path().join(format!("{index}.crt")), &certificates[index]).unwrap();
        }
        let key = std::fs::read_to_string(dir.path().join(format!("{}.key", levels.len() - 1))).unwrap();
        let sent = certificates.iter().skip(usize::from(levels.len() > 1)).rev();
        Self { root: certificates[0].clone(), pair: Pair { certificate: sent.cloned().collect(), key } }
    }
}

fn flags(words: &str, is_leaf: bool) -> String {
    let (mut key, mut flags) = ("ec -pkeyopt ec_paramgen_curve:P-256".to_owned(), String::new());
    for word in words.split_whitespace() {
        match word {
            "leaf" | "nameless" => {}
            "ca" => flags += " -addext basicConstraints=critical,CA:TRUE",
            "v1" => flags += if *NEEDS_V1_FLAG { " -x509v1" } else { "" },
            _ if word.starts_with('-') => flags += &format!(" {}", word.replacen('=', " ", 1)),
            _ if word.contains('=') => flags += &format!(" -addext {word}"),
            _ if word.starts_with("P-") => key = format!("ec -pkeyopt ec_paramgen_curve:{word}"),
            _ => key = word.to_owned(),
        }
    }
    if is_leaf && !["subjectAltName", "v1", "nameless"].iter().any(|word| words.contains(word)) {
        flags += &format!(" -addext subjectAltName=DNS:{HOST}");
    }
    format!("-newkey {key}{flags}")
}

/// Before OpenSSL 3.2, any certificate without extensions has version 1.
static NEEDS_V1_FLAG: LazyLock<bool> = LazyLock::new(|| {
    let help = Command::new("openssl").args(["req", "-help"]).output().unwrap();
    String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("-x509v1")
});

/// Returns what a command such as `pkey -traditional` makes of a key.
pub async fn convert(key: &str, command: &str) -> String {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("key"), key).unwrap();
    openssl(&dir, &format!("{command} -in key")).await
}

async fn openssl(dir: &TempDir, arguments: &str) -> String {
    let mut command = Command::new("openssl");
    command.current_dir(dir).args(arguments.split_whitespace());
    run(command).await.ok()
}
