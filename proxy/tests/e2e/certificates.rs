//! Certificates and keys, each also given to kubectl or to kcp. `Chain::new` explains the descriptions.

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair, date_time_ymd};
use rustls::version::{TLS12, TLS13};

use crate::harness::{
    fake::{Fake, ScriptedResponse, status},
    judge::{Judge, Verdict, Verdict::*},
    openssl::{Chain, HOST, convert},
    pki::{Ca, Pair, subject},
    proxy::{Kubectl, Setup},
    scene::unique,
    servers::{Owned, Server},
    *,
};

const UNKNOWN: Verdict = Refused("unknown issuer");
const NOT_A_CA: Verdict = Refused("may not sign");
const CONSTRAINED: Verdict = Refused("name constraints");
const WRONG_NAME: Verdict = Refused("not valid for name");
const REVIEW: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

/// For servers and callers alike. `$OWN` is the key usage of that side, and `$OTHER` that of the other.
const CHAINS: &[(&str, Verdict)] = &[
    ("ca", Accepted),
    ("leaf", Accepted),
    ("ca > ca", Accepted),
    ("v1 > leaf", Accepted),
    ("ca -sha1 > leaf", Accepted),
    (
        "ca rsa:2048 > ca P-384 -sigopt=rsa_padding_mode:pss -sigopt=rsa_pss_saltlen:digest > P-521 -sha512",
        Accepted,
    ),
    ("ca ed25519 > ed25519", Accepted),
    // Who may sign
    ("ca > nameless subjectKeyIdentifier=hash > leaf", NOT_A_CA),
    ("ca > basicConstraints=CA:FALSE > leaf", NOT_A_CA),
    ("ca > v1 > leaf", NOT_A_CA),
    ("subjectKeyIdentifier=hash > leaf", NOT_A_CA),
    ("ca keyUsage=digitalSignature > leaf", NOT_A_CA),
    ("basicConstraints=CA:TRUE,pathlen:1 > ca > ca", Accepted),
    ("basicConstraints=CA:TRUE,pathlen:0 > ca > leaf", NOT_A_CA),
    ("ca > basicConstraints=CA:TRUE,pathlen:0 > ca > leaf", NOT_A_CA),
    // Key usage
    ("ca extendedKeyUsage=$OWN > extendedKeyUsage=anyExtendedKeyUsage", Accepted),
    ("ca > extendedKeyUsage=$OTHER", Refused("extended key usage")),
    ("ca extendedKeyUsage=$OTHER > extendedKeyUsage=$OWN", Refused("extended key usage")),
    ("ca extendedKeyUsage=$OTHER", Refused("extended key usage")),
    // Name constraints
    ("ca nameConstraints=critical,permitted;DNS:kcp.test > ca > leaf", Accepted),
    ("ca nameConstraints=critical,permitted;DNS:other.test > ca > leaf", CONSTRAINED),
    ("ca > ca nameConstraints=excluded;DNS:kcp.test > leaf", CONSTRAINED),
    ("ca nameConstraints=permitted;DNS:other.test > ca", CONSTRAINED),
    ("ca nameConstraints=excluded;DNS:db.kcp.test > subjectAltName=DNS:*.kcp.test", CONSTRAINED),
    (
        "ca nameConstraints=permitted;IP:10.0.0.0/255.0.0.0 > subjectAltName=DNS:api.kcp.test,IP:127.0.0.1",
        CONSTRAINED,
    ),
    (
        "ca nameConstraints=permitted;email:a.test > subjectAltName=DNS:api.kcp.test,email:a@b.test",
        CONSTRAINED,
    ),
    (
        "ca nameConstraints=permitted;URI:a.test > subjectAltName=DNS:api.kcp.test,URI:spiffe://b.test/a",
        CONSTRAINED,
    ),
    (
        "ca nameConstraints=permitted;URI:a.test > subjectAltName=DNS:api.kcp.test,URI:spiffe://a.test/a",
        OnlyGoAccepts("name constraints"),
    ),
    ("ca nameConstraints=permitted;DNS:kcp.test > ca", OnlyGoAccepts("name constraints")),
    // Weak or unknown
    ("ca > -sha1", UNKNOWN),
    ("ca rsa:2048 > ca -sha1 > leaf", UNKNOWN),
    ("ca rsa:2048 > -md5", UNKNOWN),
    ("ca > ca rsa:1024 > leaf", OnlyGoAccepts("fewer than 2048 bits")),
    ("ca > ca P-224 > leaf", OnlyGoAccepts("unknown issuer")),
    ("ca > 1.2.3.4=critical,ASN1:NULL", Refused("critical extension")),
    ("ca 1.2.3.4=critical,ASN1:NULL > leaf", UNKNOWN),
];

const SERVERS: &[(&str, Verdict)] = &[
    ("ca > subjectAltName=DNS:other.test,DNS:*.KCP.test", Accepted),
    ("ca > subjectAltName=DNS:kcp.test,DNS:*.api.kcp.test,IP:127.0.0.1", WRONG_NAME),
    ("ca > subjectAltName=DNS:*.test,DNS:a*.kcp.test", WRONG_NAME),
    ("ca subjectAltName=DNS:other.test", WRONG_NAME),
    ("ca > v1 -subj=/CN=api.kcp.test", Refused("no subjectAltName")),
    ("ca > 2.5.29.32=critical,DER:3006300406022a03", OnlyGoAccepts("UnsupportedCriticalExtension")),
    ("ca > subjectAltName=DNS:api.kcp.test,DNS:zoë.test", Refused("malformed")),
    ("ca > -set_serial=-5", Refused("negative")),
    ("ca > ca policyConstraints=requireExplicitPolicy:0 > leaf", Refused("certificate policy")),
];

const CALLERS: &[(&str, Verdict)] = &[
    ("ca > v1", Accepted),
    ("v1 rsa:2048 > v1 rsa:2048", Accepted),
    ("ca nameConstraints=permitted;DNS:other.test > v1", Accepted),
    ("ca > v1 > v1", NOT_A_CA),
    ("ca > v1 -subj=/O=a/O=b/CN=first/CN=last", Accepted),
    ("ca > rsa:1024", OnlyGoAccepts("fewer than 2048 bits")),
];

/// The chains of both tables, and those that openssl cannot make.
async fn cases(table: &[(&str, Verdict)], own: &str, other: &str) -> Vec<(String, Chain, Verdict)> {
    let mut cases = Vec::new();
    for (description, verdict) in CHAINS.iter().chain(table) {
        let description = description.replace("$OWN", own).replace("$OTHER", other);
        let chain = Chain::new(&description).await;
        cases.push((description, chain, *verdict));
    }
    let (valid, past, future, outdated) = ((2020, 2120), (2020, 2021), (2110, 2120), Refused("has expired"));
    for (root, leaf, verdict) in [
        (valid, valid, Accepted),
        (valid, past, outdated),
        (valid, future, outdated),
        (past, valid, outdated),
    ] {
        cases.push((format!("valid in {root:?} > {leaf:?}"), dated(&unique("ca"), root, leaf), verdict));
    }
    let name = unique("ca");
    let namesake = Chain { root: dated(&name, valid, valid).root, ..dated(&name, valid, valid) };
    cases.push(("a CA of the same name".into(), namesake, UNKNOWN));
    let mut self_signed = Chain::new("ca").await;
    self_signed.root = Ca::new(&unique("ca")).pem;
    cases.push(("an untrusted root".into(), self_signed, UNKNOWN));
    cases
}

/// A root with this name and a leaf, each valid between two years.
fn dated(name: &str, root: (i32, i32), leaf: (i32, i32)) -> Chain {
    let params = |name, (from, to)| {
        let mut params = subject(name, &[]);
        (params.not_before, params.not_after) = (date_time_ymd(from, 1, 1), date_time_ymd(to, 1, 1));
        params
    };
    let (mut root, mut leaf) = (params(name, root), params("dated", leaf));
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    leaf.subject_alt_names = CertificateParams::new([HOST.to_owned()]).unwrap().subject_alt_names;
    let [root_key, key] = [(); 2].map(|()| KeyPair::generate().unwrap());
    let pem = root.self_signed(&root_key).unwrap().pem();
    let certificate = leaf.signed_by(&key, &Issuer::new(root, root_key)).unwrap().pem();
    Chain { root: pem, pair: Pair { certificate, key: key.serialize_pem() } }
}

fn user(pair: &Pair) -> Value {
    json!({"client-certificate-data": STANDARD.encode(&pair.certificate), "client-key-data": STANDARD.encode(&pair.key)})
}

/// A kubeconfig that expects `host` at a local port.
fn kubeconfig_for(host: &str, port: u16, root: &str, user: Value) -> String {
    let kubeconfig = Server { port, ca: root.into() }.kubeconfig("", user);
    kubeconfig.replace("\"server\":", &format!("\"tls-server-name\":\"{host}\",\"server\":"))
}

async fn compare_server(judge: &mut Judge, case: &str, root: &str, host: &str, verdict: Verdict) {
    let kubeconfig = kubeconfig_for(host, judge.fake.server.port, root, json!({"token": "own-token"}));
    judge.compare(case, kubeconfig, verdict).await;
}

pub async fn servers_are_verified_as_by_kubectl() {
    let mut judge = Judge::new().await;
    for (case, chain, verdict) in cases(SERVERS, "serverAuth", "clientAuth").await {
        judge.serve(&chain.pair, &TLS13);
        compare_server(&mut judge, &case, &chain.root, HOST, verdict).await;
    }

    let chain = Chain::new("ca > subjectAltName=DNS:*.test,DNS:a.b.test,DNS:127.0.0.1,IP:127.0.0.2").await;
    judge.serve(&chain.pair, &TLS13);
    let short_wildcard = OnlyGoAccepts("not valid for name");
    for (host, verdict) in [
        ("127.0.0.2", Accepted),
        ("127.0.0.1", WRONG_NAME),
        ("A.b.test.", Accepted),
        ("a.test", short_wildcard),
    ] {
        compare_server(&mut judge, host, &chain.root, host, verdict).await;
    }

    // The server has to prove that it has its certificate's key.
    for description in ["ca", "ca rsa:2048"] {
        let (chain, other) = (Chain::new(description).await, Chain::new(description).await);
        for version in [&TLS12, &TLS13] {
            for (key, verdict) in [(&chain.pair.key, Accepted), (&other.pair.key, Refused("BadSignature"))] {
                judge.serve(&Pair { key: key.clone(), ..chain.pair.clone() }, version);
                compare_server(
                    &mut judge,
                    &format!("{description} in {version:?}"),
                    &chain.root,
                    HOST,
                    verdict,
                )
                .await;
            }
        }
    }
    judge.finish();
}

pub async fn keys_load_as_in_kubectl() {
    let mut judge = Judge::new().await;
    let [rsa, ec, weak] =
        [Chain::new("ca > v1 rsa:2048").await, Chain::new("ca").await, Chain::new("rsa:1024").await]
            .map(|it| it.pair);
    let (pkcs1, sec1) =
        (convert(&rsa.key, "pkey -traditional").await, convert(&ec.key, "pkey -traditional").await);
    let parameters = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n";
    let encrypted = Refused("is encrypted");
    for (case, pair, key, verdict) in [
        ("PKCS#8", &rsa, rsa.key.clone(), Accepted),
        ("PKCS#8 labelled RSA", &rsa, rsa.key.replace("PRIVATE KEY", "RSA PRIVATE KEY"), Accepted),
        ("PKCS#1 labelled PKCS#8", &rsa, pkcs1.replace("RSA PRIVATE KEY", "PRIVATE KEY"), Accepted),
        ("PKCS#8 labelled EC", &ec, ec.key.replace("PRIVATE KEY", "EC PRIVATE KEY"), Accepted),
        ("SEC 1 labelled ECDSA", &ec, sec1.replace("EC PRIVATE KEY", "ECDSA PRIVATE KEY"), Accepted),
        ("SEC 1 after parameters", &ec, format!("{parameters}{sec1}"), Accepted),
        ("SEC 1 without a public key", &ec, convert(&ec.key, "ec -no_public").await, Accepted),
        ("SEC 1 with a compressed point", &ec, convert(&ec.key, "ec -conv_form compressed").await, Accepted),
        ("another key", &ec, rsa.key.clone(), Refused("does not match")),
        ("encrypted PKCS#8", &ec, convert(&ec.key, "pkey -aes128 -passout pass:word").await, encrypted),
        ("encrypted SEC 1", &ec, convert(&ec.key, "ec -aes128 -passout pass:word").await, encrypted),
        ("RSA 1024", &weak, weak.key.clone(), OnlyGoAccepts("fewer than 2048 bits")),
    ] {
        let kubeconfig = judge.fake.server.kubeconfig("", user(&Pair { key, ..pair.clone() }));
        judge.compare(case, kubeconfig, verdict).await;
    }
    judge.finish();
}

/// A gateway that trusts the client CAs in `roots`. Its upstream responds to reviews with the relayed user.
async fn gateway(roots: &str) -> (Fake, Setup) {
    let fake = Fake::start("h2").await;
    fake.respond("/clusters/root/api", 401, status(401));
    fake.on(REVIEW, |seen| {
        let all = |name| Vec::from_iter(seen.headers.get_all(name).iter().map(|it| it.to_str().unwrap()));
        let user = json!({"username": all("x-remote-user").concat(), "groups": all("x-remote-group")});
        Some(ScriptedResponse::Json(201, json!({"status": {"userInfo": user}})))
    });
    let mut setup = fake.setup(json!({}));
    fake.clients.user("front", &[]).write(setup.path("relay"));
    setup.write("users.crt", roots);
    setup.config["listen"]["clientCAFile"] = "users.crt".into();
    setup.config["upstream"]["requestHeader"] = json!({"certFile": "relay.crt", "keyFile": "relay.key"});
    (fake, setup)
}

/// The name and the sorted groups that a server gives the user of `kubeconfig`, or else kubectl's error.
async fn who(setup: &Setup, kubeconfig: String) -> Result<String, String> {
    let review = setup.path("review");
    setup.write("review", r#"{"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}"#);
    setup.write("caller", kubeconfig);
    let command = format!("create --raw /clusters/root{REVIEW} -f {}", review.display());
    let output = Kubectl(setup.path("caller")).run(&command).await;
    let review: Value = serde_json::from_str(&output.stdout).map_err(|_| output.stderr)?;
    let user = &review["status"]["userInfo"];
    // kcp keeps a certificate's order. The proxy sorts the groups, as kcp-front-proxy does.
    let mut groups: Vec<String> = serde_json::from_value(user["groups"].clone()).unwrap();
    groups.sort();
    Ok(format!("{} {}", user["username"].as_str().unwrap(), json!(groups)))
}

pub async fn what_plain_openssl_makes_serves_and_authenticates() {
    let (own, caller) = (Chain::new("ca rsa:2048").await, Chain::new("ca > v1 -subj=/CN=alice/O=team").await);
    let forged = Chain::new("ca > v1 > v1").await;
    let (_fake, setup) = gateway(&format!("{}{}", caller.root, forged.root)).await;
    let mut proxy = setup.start().await;
    let without_key = Pair { key: forged.pair.key.clone(), ..caller.pair.clone() };
    assert!(proxy.client().certified(&without_key).try_send("GET", "/api", Vec::new()).await.is_err());

    let key = own.pair.key.replace("PRIVATE KEY", "RSA PRIVATE KEY");
    Pair { key, ..own.pair }.write(proxy.setup.path("tls"));
    proxy.setup.config["listen"]["tls"] = json!({"certFile": "tls.crt", "keyFile": "tls.key"});
    proxy.restart().await;
    let who =
        async |pair| who(&proxy.setup, kubeconfig_for(HOST, proxy.setup.port, &own.root, user(pair))).await;
    assert_eq!(who(&caller.pair).await.unwrap(), r#"alice ["system:authenticated","team"]"#);
    assert_has(&who(&forged.pair).await.unwrap_err(), "may not sign");
}

pub async fn callers_are_verified_as_by_kcp() {
    let cases = cases(CALLERS, "clientAuth", "serverAuth").await;
    let own = Chain::new("ca > v1 -subj=/CN=own/O=system:masters").await;
    let roots: String = cases.iter().map(|case| &case.1).chain([&own]).map(|it| it.root.as_str()).collect();
    let (_fake, setup) = gateway(&roots).await;
    let kcp = Owned::kcp(&[format!("--client-ca-file={}", setup.path("users.crt").display())]).await;
    let proxy = setup.start().await;
    let gateway = Server { port: proxy.setup.port, ca: proxy.setup.read(".vwproxy/ca.crt") };
    let mut mismatches = String::new();
    for (case, chain, verdict) in &cases {
        let who = async |server: &Server| who(&proxy.setup, server.kubeconfig("", user(&chain.pair))).await;
        mismatches.extend(verdict.mismatch(case, who(&kcp.server).await, who(&gateway).await));
    }
    assert!(mismatches.is_empty(), "{mismatches}");

    // kcp also accepts the proxy's use of such a certificate, from a kubeconfig or from a plugin.
    let status = json!({"token": "bob-token", "clientCertificateData": own.pair.certificate, "clientKeyData": own.pair.key});
    let exec = json!({"command": "printf", "args": ["%s", json!({"status": status}).to_string()]});
    for user in [user(&own.pair), json!({"exec": exec})] {
        let setup = Setup::new(json!({"mode": "sidecar", "upstream": {"kubeconfig": "kcp"}}));
        setup.write("kcp", kcp.server.kubeconfig("/clusters/root", user));
        let sidecar = setup.start().await;
        let via = sidecar.client().at("root").token(sidecar.setup.read(".vwproxy/token").trim());
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        assert_eq!(via.create(REVIEW, review).await["status"]["userInfo"]["username"], "own");
    }
}
