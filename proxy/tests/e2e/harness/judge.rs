//! Gives one kubeconfig to kubectl and to `vwproxy check`, and compares what a server gets from each.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme, SupportedProtocolVersion,
    client::danger::HandshakeSignatureValid,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};
use serde_json::json;

use super::{
    assert_lacks,
    fake::{Fake, Seen, status},
    pki::{Ca, Pair},
    process::{run, tool},
    proxy::Setup,
};

/// What Go and vwproxy make of a case. The text is part of vwproxy's message.
#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Accepted,
    Refused(&'static str),
    /// `docs/credentials.md` has to say why.
    OnlyGoAccepts(&'static str),
    OnlyGoRefuses,
}

impl Verdict {
    /// Describes how the outcomes differ from this verdict, if they do. Each is a credential or a message.
    pub fn mismatch(
        self,
        case: &str,
        go: Result<String, String>,
        ours: Result<String, String>,
    ) -> Option<String> {
        let holds = match (self, &go, &ours) {
            (Self::Accepted, Ok(go), Ok(ours)) => go == ours,
            (Self::Refused(why), Err(_), Err(ours)) | (Self::OnlyGoAccepts(why), Ok(_), Err(ours)) => {
                ours.contains(why)
            }
            (Self::OnlyGoRefuses, Err(_), Ok(_)) => true,
            _ => false,
        };
        (!holds).then(|| format!("{case}\n  expected: {self:?}\n  Go: {go:?}\n  vwproxy: {ours:?}\n"))
    }
}

pub struct Judge {
    pub fake: Fake,
    /// The kubeconfig is in its folder `conf`. The system's CAs are those in its `system.crt`.
    pub setup: Setup,
    mismatches: Vec<String>,
}

impl Judge {
    pub async fn new() -> Self {
        let (mut fake, ca) = (Fake::start("h2").await, Ca::new("judge"));
        let setup = Setup::new(json!({"upstream": {"kubeconfig": "conf/kubeconfig"}}));
        std::fs::create_dir(setup.path("conf")).unwrap();
        setup.write("system.crt", Ca::new("system").pem);
        // This ends `check` after its first request.
        fake.respond("/", 400, status(400));
        fake.server.ca.clone_from(&ca.pem);
        let judge = Self { fake, setup, mismatches: Vec::new() };
        judge.serve(&ca.server("127.0.0.1"), &TLS13);
        judge
    }

    /// Serves with `pair` from now on, and takes any client certificate.
    pub fn serve(&self, pair: &Pair, version: &'static SupportedProtocolVersion) {
        let provider = Arc::new(default_provider());
        let chain = CertificateDer::pem_slice_iter(pair.certificate.as_bytes()).map(Result::unwrap).collect();
        let pair = CertifiedKey::new(chain, provider.key_provider.load_private_key(pair.der().1).unwrap());
        let tls = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]).unwrap();
        let tls = tls.with_client_cert_verifier(Arc::new(AnyClient));
        self.fake.serve_with(tls.with_cert_resolver(Arc::new(SingleCertAndKey::from(pair))));
    }

    pub async fn compare(&mut self, case: &str, kubeconfig: impl AsRef<[u8]>, verdict: Verdict) {
        self.setup.write("conf/kubeconfig", kubeconfig);
        let mut kubectl = tool("kubectl");
        kubectl.current_dir(self.setup.path("")).args(["--kubeconfig=conf/kubeconfig", "get", "--raw=/api"]);
        // With a kubeconfig that it takes for empty, kubectl would dial localhost:8080.
        kubectl.env("KUBERNETES_MASTER", self.fake.server.url());
        let mut outcomes = Vec::new();
        for mut command in [kubectl, self.setup.command("check --config proxy.json")] {
            command.env("SSL_CERT_FILE", "system.crt").env("SSL_CERT_DIR", "conf/none");
            let earlier = self.fake.seen("/").len();
            let output = run(command).await.failed();
            outcomes.push(self.fake.seen("/").get(earlier).map(credentials).ok_or(output));
        }
        let [go, ours] = outcomes.try_into().unwrap();
        if let Err(message) = &ours {
            assert_lacks(message, "-token");
        }
        self.mismatches.extend(verdict.mismatch(case, go, ours));
    }

    pub fn finish(self) {
        assert!(self.mismatches.is_empty(), "{}", self.mismatches.concat());
    }
}

fn credentials(Seen { headers, connection, .. }: &Seen) -> String {
    let headers = headers.iter().map(|(name, value)| format!("{name}: {value:?}"));
    let mut headers: Vec<_> = headers
        .filter(|line| line.starts_with("authorization") || line.starts_with("impersonate-"))
        .collect();
    headers.sort();
    format!("{headers:?} {:?} {:?}", connection.server_name, connection.certificate)
}

#[derive(Debug)]
struct AnyClient;

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider().signature_verification_algorithms.supported_schemes()
    }
}
