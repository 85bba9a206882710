//! Service-account tokens. The proxy checks the signature, and the shard whether the account still exists.

use std::path::Path;

use anyhow::{Result, ensure};
use jsonwebtoken::DecodingKey;
use x509_parser::{prelude::FromDer, public_key::PublicKey, x509::SubjectPublicKeyInfo};

use super::{jwt::Jwt, review};
use crate::{api::Status, auth::user::User, config, files::Files, tls, workspace::Workspaces};

/// The issuer of the tokens that are stored in Secrets.
const LEGACY_ISSUER: &str = "kubernetes/serviceaccount";

pub struct ServiceAccounts {
    /// Empty if the signature is left to the shard too.
    keys: Vec<DecodingKey>,
    issuers: Vec<String>,
    audiences: Vec<String>,
}

impl ServiceAccounts {
    pub fn load(spec: &config::ServiceAccounts, files: &mut Files) -> Result<Self> {
        let mut keys = Vec::new();
        for path in &spec.key_files {
            let read = read_keys(path, files);
            keys.extend(files.or_last_good(format!("keys {path:?}"), read)?);
        }
        Ok(Self { keys, issuers: spec.issuers.clone(), audiences: spec.audiences.clone() })
    }

    /// `cluster` is the logical cluster that the token names.
    pub async fn user(&self, jwt: &Jwt<'_>, cluster: &str, workspaces: &Workspaces) -> Result<User, Status> {
        let refused = |why: &str| {
            Status::unauthorized(format!("vwproxy does not accept the service-account token: {why}"))
        };
        let issuer = jwt.claims["iss"].as_str().unwrap_or_default();
        if !self.issuers.is_empty()
            && issuer != LEGACY_ISSUER
            && !self.issuers.iter().any(|known| known == issuer)
        {
            return Err(refused("its issuer is not among those of vwproxy's config"));
        }
        if !self.keys.is_empty() && !jwt.verify(&self.keys, None).map_err(|why| refused(&why))? {
            return Err(refused("none of the keys in vwproxy's config has signed it"));
        }
        let user = review::in_workspace(workspaces, cluster, jwt.raw, &self.audiences).await?;
        // Any issuer that the shard trusts can put a cluster's name into a token.
        Some(user)
            .filter(|user| user.name.starts_with("system:serviceaccount:"))
            .ok_or_else(|| refused("it names another kind of user"))
    }
}

fn read_keys(path: &Path, files: &mut Files) -> Result<Vec<DecodingKey>> {
    let key = |der: &Vec<u8>| {
        let (_, info) = SubjectPublicKeyInfo::from_der(der).ok()?;
        match info.parsed().ok()? {
            PublicKey::RSA(_) => Some(DecodingKey::from_rsa_der(&info.subject_public_key.data)),
            PublicKey::EC(point) => Some(DecodingKey::from_ec_der(point.data())),
            _ => None,
        }
    };
    let keys: Vec<_> = tls::public_keys(&files.read(path)?).iter().filter_map(key).collect();
    ensure!(!keys.is_empty(), "{} holds no RSA or ECDSA key or certificate in PEM form", path.display());
    Ok(keys)
}
