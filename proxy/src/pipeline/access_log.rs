//! Records each request in the metrics, and in the access log if that is on.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::{HeaderValue, Method, header, response::Parts};
use http_body::Body as _;
use tokio::time::Instant;

use super::Plan;
use crate::{
    api::{
        Request, Response, Status, body,
        request::{Resource, Verb},
        trace::{AUDIT_ID, Trace},
    },
    auth::{Identity, UserCache},
    config::{AccessLog, Config},
    exchange::Exchange,
    log::{truncate, warn_once},
    metrics::METRICS,
    workspace::Backend,
};

pub struct Record {
    pub trace: Arc<Trace>,
    started: Instant,
    method: Method,
    /// Whether the request also counts in the metrics of kcp-front-proxy.
    has_front_proxy_metrics: bool,
    route: &'static str,
    verb: Option<Verb>,
    line: Option<Box<Line>>,
}

struct Line {
    access: AccessLog,
    peer: IpAddr,
    /// Without the query, in which some clients put credentials.
    path: String,
    /// The next three are `None` for a request that was refused before it was planned.
    caller: Option<(Identity, Arc<Backend>)>,
    workspace: Option<String>,
    resource: Option<Resource>,
}

impl Record {
    pub fn begin(config: &Config, request: &Request, peer: IpAddr) -> Self {
        let access = config.log.access;
        let line = || {
            let path = truncate(request.uri().path()).into();
            Box::new(Line { access, peer, path, caller: None, workspace: None, resource: None })
        };
        Self {
            trace: Arc::new(Trace::of(request.headers())),
            started: Instant::now(),
            method: request.method().clone(),
            has_front_proxy_metrics: config.listen.health_and_metrics,
            route: "refused",
            verb: None,
            line: (access != AccessLog::None).then(line),
        }
    }

    pub fn describe(&mut self, Exchange { info, to, identity, backend, .. }: &Exchange, plan: &Plan) {
        (self.route, self.verb) = (plan.handler.route(), info.verb());
        if let Some(line) = &mut self.line {
            line.caller = Some((identity.clone(), backend.clone()));
            (line.workspace, line.resource) = (to.prefix(info).map(str::to_owned), info.resource().cloned());
        }
    }

    /// Turns the outcome into the final response. The line is logged first, so that nothing is read without it.
    pub async fn finish(self, outcome: Result<Response, Status>, users: &UserCache) -> Response {
        let Self { trace, started, method, has_front_proxy_metrics, route, verb, line } = self;
        let route = trace.route_or(route);
        let response = outcome.unwrap_or_else(|status| {
            tracing::debug!(route, code = status.code.as_u16(), "{:?}", status.message);
            if status.code.is_server_error() {
                warn_once(&status.message);
            }
            status.into_response()
        });
        let (mut head, mut body) = response.into_parts();
        // The ID is no secret. Marking it sensitive keeps a value that never repeats out of HTTP/2's header table.
        head.headers.entry(AUDIT_ID).or_insert_with(|| trace.audit_id().clone()).set_sensitive(true);
        let took = started.elapsed();
        METRICS.count_response(route, verb.map_or("other", Verb::as_str), head.status, took);
        if has_front_proxy_metrics {
            METRICS.front_proxy.count_response(&method, head.status, took);
        }
        if let Some(line) = line {
            Box::pin(line.write(users, route, &method, &head, &trace, took)).await;
        }
        if method == Method::HEAD {
            if let Some(length) = body.size_hint().exact().filter(|length| *length > 0) {
                head.headers.insert(header::CONTENT_LENGTH, length.into());
            }
            body = body::empty();
        }
        Response::from_parts(head, body)
    }
}

impl Line {
    async fn write(
        self,
        users: &UserCache,
        route: &str,
        method: &Method,
        head: &Parts,
        trace: &Trace,
        took: Duration,
    ) {
        let Self { access, peer, path, caller, workspace, resource } = self;
        let (code, replica, resource) = (head.status.as_u16(), trace.replica.get(), resource.as_ref());
        if access != AccessLog::All && replica.is_none() {
            return;
        }
        // After these responses, asking for the user's name would fail too, or add to a flood.
        let may_ask = !matches!(code, 401 | 429 | 502..=504);
        let user = match &caller {
            Some((identity, backend)) => {
                users.name(identity, backend, workspace.as_deref().unwrap_or("root"), may_ask).await
            }
            None => None,
        };
        let text = |value: Option<&HeaderValue>| {
            value.map(|it| truncate(&String::from_utf8_lossy(it.as_bytes())).to_owned())
        };
        tracing::info!(
            user,
            impersonated = text(caller.as_ref().and_then(|(identity, _)| identity.impersonated_user())),
            workspace = workspace.as_deref().map(truncate),
            replica,
            verb = resource.map(|resource| resource.verb.as_str()),
            namespace = resource.and_then(|resource| resource.authorized_namespace().map(truncate)),
            name = resource.and_then(|resource| resource.name.as_deref().map(truncate)),
            method = truncate(method.as_str()),
            path,
            route,
            code,
            ms = took.as_millis() as u64,
            peer = %peer,
            audit_id = text(head.headers.get(AUDIT_ID)),
            traceparent = text(trace.parent.as_ref()),
            "access"
        );
    }
}
