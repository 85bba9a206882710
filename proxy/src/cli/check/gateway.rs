//! Checks a gateway's setup: that kcp accepts relayed users, that other servers answer, and that shards send clients to the proxy.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Uri};

use crate::{
    api::REMOTE_USER,
    auth::{
        Attributes, Authenticator, Basis, Credential, GroupFilter, Identity, proxy_is_allowed, user_info,
    },
    checker::Checker,
    config::{Config, Mode, OtherTokens},
    server::state::{ServingCertificate, generated_hosts},
    upstream::Error,
    workspace::Shards,
};

const TRIAL_USER: &str = "vwproxy:check";
const MASTERS: &str = "system:masters";

impl Checker {
    /// Checks that each issuer gives its keys, and that the proxy may send the TokenReviews that it needs.
    pub(super) async fn authentication(&mut self, config: &Config, authenticator: &Authenticator) {
        for (url, fetched) in authenticator.tokens.try_issuers().await {
            match fetched {
                Ok(()) => self.ok(format!("the issuer {url} gives its keys")),
                Err(status) => self.problem("authentication", status),
            }
        }
        if config.request_header().is_some() && GroupFilter::of(config).passes(MASTERS) {
            let message = format!(
                "{MASTERS} is not dropped, so its users have every right from outside too; this list replaces the default"
            );
            self.warn("upstream.requestHeader.dropGroups", message);
        }
        let has_third_parties = config.mounts.is_some() || !config.mappings.is_empty();
        let needs_reviews = config.authentication.needs_reviews()
            || has_third_parties && config.authentication.other_tokens() == OtherTokens::Pass;
        let Some(kcp) = self.workspaces.backends.kcp.clone().filter(|_| needs_reviews) else { return };
        let review = Attributes { verb: "create", ..Attributes::on("authentication.k8s.io", "tokenreviews") };
        match proxy_is_allowed(&kcp, "root", &review).await {
            Ok(true) => self.ok("vwproxy may review tokens".into()),
            Ok(false) => self.problem(
                "upstream.kubeconfig",
                "vwproxy may not create tokenreviews; apply config/token-reviews.yaml",
            ),
            Err(error) => self.problem("upstream.kubeconfig", error),
        }
    }

    /// Checks that each mapping's backend can be reached. A response with any status shows that.
    pub(super) async fn mappings(&mut self, config: &Config) {
        let backends = self.workspaces.backends.mapped.clone();
        for (index, (mapping, backend)) in config.mappings.iter().zip(backends).enumerate() {
            match backend.relay.get_object("/livez").await {
                Ok(_) | Err(Error::Refused { .. } | Error::Malformed(_)) => {
                    self.ok(format!("the backend of {} answers at {}", mapping.path, mapping.backend));
                }
                Err(error) => {
                    self.problem(&format!("mappings[{index}]"), format!("for {}: {error}", mapping.path))
                }
            }
        }
    }

    pub(super) async fn gateway(
        &mut self,
        config: &Config,
        pair: Option<&ServingCertificate>,
        shards: &Arc<Shards>,
    ) {
        let Some(kcp) = &self.workspaces.backends.kcp.clone() else { return };
        if config.request_header().is_some() {
            let user = HeaderMap::from_iter([(REMOTE_USER, HeaderValue::from_static(TRIAL_USER))]);
            let key = "upstream.requestHeader";
            let identity =
                Identity::new(Credential::User(Arc::new(user), Basis::Certificate), &HeaderMap::new());
            match user_info(&identity, kcp, "root").await.map(|user| user.username.unwrap_or_default()) {
                Ok(name) if name == TRIAL_USER => {
                    self.ok("upstream takes certificate users from X-Remote-*".into())
                }
                Ok(name) => self.problem(key, format!("upstream takes a relayed user for {name:?}")),
                Err(error) if error.code() == Some(401) => {
                    self.problem(
                        key,
                        "upstream does not trust this certificate; see its --requestheader-* flags",
                    );
                }
                Err(error) => self.problem(key, error),
            }
        }

        // A failure to list Shards has been reported already.
        let Ok(all) = shards.all().await else { return };
        let upstream = kcp.own.server();
        if all.len() > 1 && !config.routes_to_shards() && all.iter().any(|shard| shard.base_url == upstream) {
            let message = "this is one shard of several, so the others' workspaces are out of reach; \
                name kcp-front-proxy, or set upstream.shards.route";
            self.warn("upstream.kubeconfig", message);
        }
        let is_ours = |url: &str| {
            let parsed = url.parse::<Uri>().unwrap_or_default();
            let host = parsed.host().unwrap_or_default().trim_matches(['[', ']']);
            let is_named = pair.map_or_else(
                || generated_hosts(config).iter().any(|own| own == host),
                |pair| pair.names(host),
            );
            let is_kcps = all.iter().any(|shard| shard.base_url == url) || url == upstream;
            // A Service can map the port to another, so the port has to match only on loopback.
            let port = Config::socket_address(&config.listen.address).ok().map(|address| address.port());
            let is_loopback =
                host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
            is_named && !is_kcps && (!is_loopback || parsed.port_u16().or(Some(443)) == port)
        };
        for shard in all.iter().filter(|shard| config.mode == Mode::Gateway && !is_ours(&shard.external_url))
        {
            let message = format!(
                "shard {}'s externalURL is {}, so clients that follow a Workspace's spec.URL go around vwproxy; \
                 set its --shard-external-url to the proxy's address",
                shard.name, shard.external_url
            );
            self.warn("upstream", message);
        }
    }
}
