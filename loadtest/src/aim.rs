//! The `aim` command, which sends GETs to a user's own deployment.

use std::{cell::Cell, io::IsTerminal, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use kube_client::{
    Config,
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    client::{Protocol, RequestSpec, STEP_TIMEOUT, Server, read_body},
    expect::Expect,
    load::{Clients, Plan},
};

/// The shortest timeout for the first response of each path, however short the run is.
const MIN_FIRST_RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Aim {
    /// A kubeconfig with the server, its CA, and a user with a token or a client certificate
    #[arg(long)]
    kubeconfig: PathBuf,
    /// The context to use, in place of the current one
    #[arg(long)]
    context: Option<String>,
    /// The paths to append to the server's URL, such as /api/v1/namespaces. Several are read in turn
    #[arg(required = true)]
    paths: Vec<String>,
    /// Requests a second. With 0, each client sends its next request as soon as it has a response
    #[arg(long, default_value_t = 100)]
    rate: u32,
    /// End the run after this many seconds
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// End the run after this many requests
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
    requests: u64,
    /// The most requests at once. On HTTP/2, ten share a connection
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u16).range(1..=10_000))]
    clients: u16,
    #[arg(long, default_value = "http2")]
    protocol: Protocol,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Aim {
    pub async fn run(self) -> Result<()> {
        let (server, prefix, token) =
            self.read_kubeconfig().await.with_context(|| self.kubeconfig.display().to_string())?;
        let (mut first, mut requests) = (server.connect(self.protocol).await?, Vec::new());
        for path in &self.paths {
            ensure!(path.starts_with('/'), "the path {path:?} must start with /");
            let request = RequestSpec::new(&format!("{prefix}{path}"), token.as_deref())?;
            let limit = Duration::from_secs(self.seconds).clamp(MIN_FIRST_RESPONSE_TIMEOUT, STEP_TIMEOUT);
            let body = timeout(limit, async { read_body(first.get(&request).await?).await }).await;
            let body = body
                .map_err(|_| anyhow!("{path} did not end within {limit:?}; a watch cannot be measured"))??;
            let body: Value =
                serde_json::from_slice(&body).with_context(|| format!("{path} does not answer JSON"))?;
            requests.push((request, Expect::Kind(body.get("kind").cloned().unwrap_or_default())));
        }

        let mut clients = Clients::connect(&server, self.protocol, self.clients.into(), 10).await?;
        let per_second = Some(self.rate).filter(|rate| *rate > 0);
        let plan = Plan {
            time: Duration::from_secs(self.seconds),
            requests: self.requests,
            per_second,
            catches_up: false,
        };
        let (done, end) = (Cell::new(0), if std::io::stderr().is_terminal() { '\r' } else { '\n' });
        let progress = async {
            for second in 1.. {
                sleep(Duration::from_secs(1)).await;
                eprint!("{second} of {} s: {} answers{end}", self.seconds, done.get());
            }
        };
        let outcome = tokio::select! {
            outcome = clients.run(&requests, plan, &done) => outcome,
            () = progress => unreachable!("the run is bounded"),
        };
        let outcome = outcome.with_context(|| format!("after {} right answers", done.get()))?;
        let (count, rate) = (outcome.latency.count(), outcome.per_second());
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| outcome.latency.ms(quantile));
        if rate < 0.95 * f64::from(self.rate) {
            eprintln!(
                "warning: only {rate:.0} of {} a second were answered, so the times are mostly waiting",
                self.rate
            );
        }
        match self.json {
            true => println!(
                "{}",
                json!({"requests": count, "perSecond": rate, "p50Ms": p50, "p99Ms": p99, "maxMs": max})
            ),
            false => println!(
                "{count} answers, all right, {rate:.0} a second; p50 {p50:.2} ms, p99 {p99:.2} ms, max {max:.2} ms"
            ),
        }
        Ok(())
    }

    /// Reads the kubeconfig. Returns the server, the path of its URL, and the user's token.
    async fn read_kubeconfig(&self) -> Result<(Server, String, Option<String>)> {
        // A parser's message would quote the file, which holds credentials.
        let file = Kubeconfig::read_from(self.kubeconfig.canonicalize()?)
            .map_err(|_| anyhow!("not a kubeconfig"))?;
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let config = Config::from_custom_kubeconfig(file, &options).await?;
        let (url, user) = (&config.cluster_url, &config.auth_info);
        ensure!(
            user.exec.is_none() && user.auth_provider.is_none(),
            "plugins are not run; give the user a token"
        );
        ensure!(user.impersonate.is_none(), "the user impersonates another, which the driver does not do");
        let authority = url.authority().filter(|_| url.scheme_str() == Some("https"));
        let authority = authority.context("the server's URL must start with https://")?.clone();
        let name = config.tls_server_name.as_deref().unwrap_or(authority.host().trim_matches(['[', ']']));
        let token = match (&user.token_file, &user.token) {
            (Some(file), _) => {
                Some(std::fs::read_to_string(file).with_context(|| file.clone())?.trim().to_owned())
            }
            (None, token) => token.as_ref().map(|token| token.expose_secret().to_owned()),
        };
        let server = Server {
            name: name.to_owned().try_into()?,
            tls: config.rustls_client_config()?,
            authority,
            max_segment: None,
        };
        Ok((server, url.path().trim_end_matches('/').to_owned(), token))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::{
        Command,
        origin::Origin,
        peer::{Binaries, TestEnv},
    };

    #[tokio::test]
    async fn a_run_ends_at_its_bound_and_a_failed_response_fails_it() {
        drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
        let env = TestEnv::new(Binaries { vwproxy: "/".into(), ..Binaries::default() }).unwrap();
        let origin = Origin::start(&env, 1).unwrap();
        let kubeconfig = env.path(&env.kubeconfig(origin.port).unwrap());
        let aim = async |rest: &str| {
            let args = ["driver", "aim", "--kubeconfig", kubeconfig.to_str().unwrap()];
            let Command::Aim(aim) = Command::parse_from(args.into_iter().chain(rest.split(' '))) else {
                unreachable!()
            };
            aim.run().await.map_err(|error| format!("{error:#}"))
        };
        assert_eq!(
            aim("--seconds=3600 --requests=20 --rate=0 --protocol=http1 /clusters/a/api /clusters/a/api/v1/nodes/one").await,
            Ok(())
        );
        assert_eq!(
            aim("--seconds=3600 --requests=20 --rate=1000 --json /clusters/a/api/v1/nodes/one").await,
            Ok(())
        );
        // Far more requests are due than could be served within `STEP_TIMEOUT`. The run must still end on
        // time.
        let overload = "--seconds=1 --rate=1000000000 --requests=1000000000 /clusters/a/api/v1/nodes/one";
        assert_eq!(aim(overload).await, Ok(()));
        for (path, cause) in [("missing", "answered 404"), ("api/v1/namespaces?watch=true", "did not end")] {
            let error = aim(&format!("--seconds=1 /clusters/a/api /clusters/a/{path}")).await.unwrap_err();
            assert!(error.starts_with(&format!("/clusters/a/{path} {cause}")), "{error}");
        }
    }
}
