//! Verifies the ID tokens of one OpenID provider, with the keys that it publishes.
//!
//! A TokenReview cannot do this: shards may lack the provider or trust it on other terms, and a review would not show that.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use arc_swap::ArcSwapOption;
use http::Uri;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, jwk::Jwk};
use serde_json::Value;
use tokio::time::Instant;

use super::{claims::ClaimRules, issuer_spec::IssuerSpec, jwt::Jwt};
use crate::{
    api::Status,
    auth::user::User,
    cache::Cache,
    config::Oidc,
    files::Files,
    tls,
    upstream::{Client, Login, Role, kubeconfig::load_ca},
};

/// Keys of this age are fetched again in the background, so that a withdrawn key stops working.
const REFRESH_AFTER: Duration = Duration::from_secs(600);
/// The least time between two fetches, which any made-up token can cause.
const FETCH_INTERVAL: Duration = Duration::from_secs(2);
const MAX_KEYS: usize = 100;

pub struct Issuer {
    pub url: String,
    audiences: Vec<String>,
    /// Empty allows all that use a public key.
    algorithms: Vec<Algorithm>,
    rules: Arc<ClaimRules>,
    discovery: Uri,
    /// Has the CA to trust.
    login: Arc<Login>,

    /// The last that were fetched, which stay in use during an outage.
    keys: ArcSwapOption<Keys>,
    last_fetch: Cache<(), Result<(), Status>>,
}

struct Keys {
    by_id: Vec<(Option<String>, DecodingKey)>,
    fetched_at: Instant,
}

impl Issuer {
    pub async fn from_keys(keys: &Oidc, files: &mut Files) -> Result<Arc<Self>> {
        let algorithm = |name: &String| {
            let algorithm = name.parse::<Algorithm>().ok().filter(|it| it.family() != AlgorithmFamily::Hmac);
            algorithm.with_context(|| {
                format!(
                    "vwproxy cannot verify {name:?}; it knows RS, PS (256, 384, 512), ES256, ES384 and EdDSA"
                )
            })
        };
        let algorithms = match keys.signing_algorithms.as_slice() {
            [] => vec![Algorithm::RS256],
            names => names.iter().map(algorithm).collect::<Result<_>>()?,
        };
        let ca = keys.ca_file.as_ref().map(|path| load_ca(path, files)).transpose()?;
        Self::new(&IssuerSpec::of(keys), algorithms, ca).await
    }

    /// The issuers in an AuthenticationConfiguration. If the file is broken, its last good version is used.
    pub async fn from_file(path: &Path, files: &mut Files) -> Result<Vec<Arc<Self>>> {
        let loaded = async {
            let mut issuers = Vec::new();
            for (index, spec) in IssuerSpec::all_in(&files.read(path)?)?.iter().enumerate() {
                let pem = spec.issuer.certificate_authority.as_ref().filter(|pem| !pem.is_empty());
                let ca = pem
                    .map(|pem| tls::pem_certificates(pem.as_bytes()).iter().map(|it| it.to_vec()).collect());
                issuers.push(Self::new(spec, Vec::new(), ca).await.with_context(|| format!("jwt[{index}]"))?);
            }
            anyhow::Ok(issuers)
        };
        let loaded = loaded.await.with_context(|| path.display().to_string());
        files.or_last_good(format!("issuers {path:?}"), loaded)
    }

    async fn new(
        spec: &IssuerSpec,
        algorithms: Vec<Algorithm>,
        ca: Option<Vec<Vec<u8>>>,
    ) -> Result<Arc<Self>> {
        let provider = &spec.issuer;
        let well_known = format!("{}/.well-known/openid-configuration", provider.url.trim_end_matches('/'));
        let discovery = provider.discovery_url.as_ref().filter(|url| !url.is_empty()).unwrap_or(&well_known);
        let mut server =
            kube_client::Config::new(discovery.parse().ok().context("the issuer's URL is not a URL")?);
        server.root_cert = ca;
        Ok(Arc::new(Self {
            url: provider.url.clone(),
            audiences: provider.audiences.clone(),
            algorithms,
            rules: Arc::new(ClaimRules::compile(spec)?),
            login: Login::new(&server, &[]).await?,
            discovery: server.cluster_url,
            keys: ArcSwapOption::empty(),
            last_fetch: Cache::new(1),
        }))
    }

    pub async fn user(self: &Arc<Self>, jwt: &Jwt<'_>) -> Result<User, Status> {
        let refused =
            |why: String| Status::unauthorized(format!("vwproxy does not accept the ID token: {why}"));
        if !self.algorithms.is_empty() && !self.algorithms.contains(&jwt.algorithm) {
            return Err(refused(format!(
                "it is signed with {:?}, and only {:?} may be",
                jwt.algorithm, self.algorithms
            )));
        }
        if !self.has_signed(jwt).map_err(refused)? {
            // The provider may have a new key.
            self.fetch_keys().await?;
            if !self.has_signed(jwt).map_err(refused)? {
                return Err(refused("none of its issuer's keys has signed it".into()));
            }
        }
        let (rules, claims) = (self.rules.clone(), jwt.claims.clone());
        let mapped = tokio::task::spawn_blocking(move || rules.user(&claims)).await;
        mapped.map_err(|_| Status::unavailable("vwproxy could not read the token's claims"))?.map_err(refused)
    }

    fn has_signed(self: &Arc<Self>, jwt: &Jwt<'_>) -> Result<bool, String> {
        let Some(keys) = self.keys.load_full() else { return Ok(false) };
        if keys.fetched_at.elapsed() > REFRESH_AFTER {
            let issuer = self.clone();
            tokio::spawn(async move { issuer.fetch_keys().await });
        }
        let named = keys.by_id.iter().filter(|(id, _)| jwt.key_id.is_none() || *id == jwt.key_id);
        jwt.verify(named.map(|(_, key)| key), Some(&self.audiences))
    }

    /// Fails with a 503 if the provider does not give its keys.
    pub async fn fetch_keys(&self) -> Result<(), Status> {
        let load = || async {
            let stored = self.read_keys().await.map(|keys| self.keys.store(Some(Arc::new(keys))));
            let outage = |error| {
                Status::unavailable(format!("vwproxy cannot get the keys of {}: {error:#}", self.url))
            };
            (stored.map_err(outage), FETCH_INTERVAL)
        };
        self.last_fetch.get_or_load((), load).await
    }

    async fn read_keys(&self) -> Result<Keys> {
        let document = self.get(&self.discovery).await?;
        ensure!(
            document["issuer"] == self.url,
            "its discovery document names the issuer {:.200}",
            document["issuer"].to_string()
        );
        let url = document["jwks_uri"].as_str().and_then(|url| url.parse().ok());
        let set = self.get(&url.ok_or_else(|| anyhow!("its discovery document has no jwks_uri"))?).await?;
        // A set may also hold keys of kinds that the proxy does not know.
        let keys = set["keys"].as_array().into_iter().flatten().take(MAX_KEYS).filter_map(|key| {
            let key: Jwk = serde_json::from_value(key.clone()).ok()?;
            Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))
        });
        Ok(Keys { by_id: keys.collect(), fetched_at: Instant::now() })
    }

    async fn get(&self, url: &Uri) -> Result<Value> {
        let client = Client::new(url, "", self.login.clone(), Role::Own)?;
        Ok(client.get_json(url.path_and_query().map_or("/", |target| target.as_str())).await?)
    }
}
