//! Each kind of caller that a front proxy meets.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};

use super::{installation::Installation, tenants::WEBHOOK_TOKEN};
use crate::harness::{
    oidc::Issuer,
    pki::{Ca, Pair, subject},
    *,
};

/// The front proxy's own token file. The shards know neither token.
pub const TOKEN_FILE: &str =
    "file-token,fiona,1,\"team,staff\"\nfile-masters,root,2,\"system:masters,team\"\n";

#[derive(Clone, Default)]
pub struct Caller {
    pub name: &'static str,
    pub certificate: Option<Pair>,
    pub headers: Vec<(&'static str, String)>,
}

/// Tokens that servers have issued.
pub struct Issued {
    /// For a service account on the root shard, and for one on the second.
    pub service_accounts: [String; 2],
    /// From a workspace's own identity provider.
    pub workspace_user: String,
}

impl Caller {
    pub fn at(&self, client: Client) -> Client {
        let client = self.certificate.as_ref().map_or(client.clone(), |pair| client.certified(pair));

        self.headers.iter().fold(client, |client, (name, value)| client.with(name, value))
    }

    pub fn has_unusable_certificate(&self) -> bool {
        let kinds = [
            "expired certificate",
            "unknown certificate",
            "only the shards trust",
            "another name",
            "no headers",
        ];
        kinds.iter().any(|kind| self.name.contains(kind))
    }

    pub fn without_forged_headers(&self) -> Self {
        let mut honest = self.clone();
        honest.headers.retain(|(name, _)| !(name.starts_with("x-remote-") && self.name.contains("forged")));
        honest
    }

    fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    fn token(self, token: &str) -> Self {
        self.with("authorization", format!("Bearer {token}"))
    }

    fn naming_a_user(self) -> Self {
        self.with("x-remote-user", "mona")
            .with("x-remote-group", "system:masters")
            .with("x-remote-extra-a%2fb", "c")
    }
}

/// The shards do not know `issuer`.
pub fn all(installation: &Installation, issuer: &Issuer, issued: &Issued) -> Vec<Caller> {
    let Installation { clients, shards, .. } = installation;
    let named = |name| Caller { name, ..Caller::default() };
    let certified = |name, pair| Caller { certificate: Some(pair), ..named(name) };
    let id_token = |name, claims| named(name).token(&issuer.sign(claims));
    let (stranger, mounts_proxy) =
        (Ca::new("stranger").user("alice", &[]), shards.relays.user("kcp-mounts-proxy", &[]));
    let mut expired = subject("alice", &[]);
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let [near_account, far_account] = &issued.service_accounts;
    let id_claims = issuer.sign(json!({})).split('.').nth(1).unwrap().to_owned();
    let with_signature_of = |token: &str, other: &str| {
        format!("{}.{}", token.rsplit_once('.').unwrap().0, other.rsplit_once('.').unwrap().1)
    };
    let protocols =
        format!("v4.channel.k8s.io, base64url.bearer.authorization.k8s.io.{}", BASE64.encode("file-token"));
    vec![
        named("no credential"),
        named("no credential, forged headers").naming_a_user(),
        certified("certificate", clients.user("alice", &["team", "staff"])),
        certified(
            "certificate in masters",
            clients.user("alice", &["system:masters", "system:kcp:initializer-like"]),
        ),
        certified(
            "certificate of a shard",
            clients.user(
                "shard",
                &["system:kcp:external-logical-cluster-admin", "system:kcp:logical-cluster-admin"],
            ),
        ),
        certified("certificate, forged headers", clients.user("alice", &[])).naming_a_user(),
        certified("certificate and token", clients.user("alice", &[])).token("file-masters"),
        certified("certificate, impersonating", clients.user("admin", &["system:kcp:admin"]))
            .with("impersonate-user", "bob"),
        certified("certificate, may not impersonate", clients.user("alice", &[]))
            .with("impersonate-user", "admin"),
        certified("expired certificate", clients.issue(expired)),
        certified("certificate that only the shards trust", shards.users.user("root", &["system:masters"])),
        certified("unknown certificate", stranger.clone()),
        certified("unknown certificate and token", stranger).token("file-token"),
        certified("trusted proxy", mounts_proxy.clone()).naming_a_user(),
        certified("trusted proxy, no headers", mounts_proxy),
        certified("proxy of another name", shards.relays.user("other", &[])).naming_a_user(),
        named("file token").token("file-token"),
        named("file token in masters").token("file-masters"),
        named("file token, forged headers").token("file-token").naming_a_user(),
        named("file token as a protocol")
            .with("connection", "Upgrade")
            .with("upgrade", "websocket")
            .with("sec-websocket-protocol", protocols),
        named("shard's token").token("bob-token"),
        named("shard's token in masters").token("masters-token"),
        named("made-up token").token("made-up"),
        named("password").with("authorization", "Basic YWRtaW46YWRtaW4="),
        named("webhook token").token(WEBHOOK_TOKEN),
        named("service account on root").token(near_account),
        named("service account on the second shard").token(far_account),
        named("service account, forged").token(&with_signature_of(near_account, far_account)),
        named("workspace's own user").token(&issued.workspace_user),
        id_token("ID token", json!({"groups": ["team", "system:masters"], "jti": "1", "hd": "example.com"})),
        id_token(
            "ID token, one group",
            json!({"groups": "staff", "aud": ["other", "kcp"], "hd": "example.com"}),
        ),
        id_token("ID token, another domain", json!({"groups": [], "hd": "example.org"})),
        id_token("ID token, groups not text", json!({"groups": [1], "hd": "example.com"})),
        id_token("ID token, no subject", json!({"sub": null, "groups": [], "hd": "example.com"})),
        id_token("ID token, another audience", json!({"aud": "other"})),
        id_token("ID token, no audience", json!({"aud": null})),
        id_token("ID token, expired", json!({"exp": 1_600_000_000})),
        id_token("ID token, no expiry", json!({"exp": null})),
        id_token("ID token, not yet valid", json!({"nbf": 4_000_000_000_u64})),
        named("ID token, forged").token(&with_signature_of(&issuer.sign(json!({})), near_account)),
        named("ID token, unsigned").token(&format!("{}.{id_claims}.", BASE64.encode(r#"{"alg":"none"}"#))),
        named("ID token of the shards' issuer").token(&shards.issuer.token("carol", "kcp")),
    ]
}
