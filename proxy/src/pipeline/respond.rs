//! Sends a response on its way: as a tunnel, as a watch, over a WebSocket, or as an ordinary body.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use http::{HeaderValue, Method, StatusCode, Version, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::{
    Generation, Peer, Pipeline, Plan, gzip,
    limiter::Permit,
    open_watch::OpenWatch,
    unread::{self, BudgetShare},
    websocket::{self, Handshake},
};
use crate::{
    api::{
        Response, Rewritten, Status,
        body::{self, Backlog},
        ending::{Ending, end_on},
        request::{Target, Verb},
        trace::Trace,
    },
    exchange::Exchange,
    log::warn_once,
    metrics::{Counted, METRICS},
};

/// What hyper and rustls queue of a watch on HTTP/1.1, which has no flow control.
const HTTP1_BUFFER: usize = 320 << 10;

/// What has to be remembered of a request, which is consumed when it is sent, to deliver its response.
pub struct Responder {
    route: &'static str,
    trace: Arc<Trace>,
    in_flight: Counted,
    /// False for what servers tell anyone, such as their health.
    needs_access: bool,
    /// `None` for a response that may be idle for any time, such as a log.
    idle_timeout: Option<Duration>,
    /// A pod's log may wait in a pager.
    may_stay_unread: bool,
    is_http2: bool,
    /// Set if the response may be compressed.
    accept_encoding: Option<HeaderValue>,
    upgrade: Option<OnUpgrade>,
    watch: Option<Box<OpenWatch>>,
    /// Set for a watch over a WebSocket.
    websocket: Option<Box<Handshake>>,
}

impl Responder {
    pub fn new(generation: &Arc<Generation>, exchange: &mut Exchange, plan: &Plan, peer: &Peer) -> Self {
        let (config, is_long_running) = (&generation.config, exchange.info.is_long_running());
        let is_watch = exchange.info.verb() == Some(Verb::Watch);
        let may_gzip = config.listen.gzip && !is_long_running && exchange.head.method != Method::HEAD;
        Self {
            route: plan.handler.route(),
            trace: exchange.trace.clone(),
            in_flight: Counted::new(&METRICS.in_flight),
            needs_access: !matches!(exchange.info.target, Target::Other),
            idle_timeout: (!is_long_running).then(|| Duration::from_secs(config.timeouts.answer_seconds)),
            may_stay_unread: is_long_running && exchange.info.resource().is_some(),
            is_http2: exchange.head.version == Version::HTTP_2,
            accept_encoding: may_gzip
                .then(|| exchange.head.headers.get(header::ACCEPT_ENCODING).cloned())
                .flatten(),
            upgrade: exchange.head.extensions.remove::<OnUpgrade>().filter(|_| exchange.is_upgrade()),
            watch: is_watch.then(|| OpenWatch::new(generation, exchange, peer)),
            websocket: is_watch.then(|| Handshake::of(&exchange.head)).flatten(),
        }
    }

    pub async fn respond(
        mut self,
        pipeline: &Arc<Pipeline>,
        permit: Permit<'_>,
        outcome: Result<Response, Status>,
    ) -> Result<Response, Status> {
        let code = outcome.as_ref().map_or_else(|status| status.code, Response::status);
        let (caller, limits) = (permit.key.caller, permit.limits);
        // A request that turns out to be over its quota has already been made. Only a watch can still be refused.
        let guard = match permit.settle(code, self.needs_access) {
            Err(over_quota) if self.watch.is_some() => return Err(over_quota),
            settled => settled.unwrap_or_default(),
        };
        let mut response = outcome?;
        if let Some(watch) = self.watch.as_mut().filter(|_| self.trace.replica.get().is_none()) {
            watch.outlive_token();
        }

        if let Some(downstream) = self.upgrade.take_if(|_| code == StatusCode::SWITCHING_PROTOCOLS) {
            let ending = self.watch.map(|watch| watch.ending(pipeline.clone()));
            pipeline.tasks.spawn(tunnel(downstream, hyper::upgrade::on(&mut response), ending, guard));
            return Ok(response);
        }
        if let Some(watch) = self.watch.filter(|_| code == StatusCode::OK) {
            let guard = (guard, Counted::new(&METRICS.watches.of(self.trace.route_or(self.route))));
            let share = BudgetShare {
                budget: pipeline.unread.clone(),
                limit: limits.unread_megabytes << 20,
                caller,
                backlog: response.extensions_mut().remove().unwrap_or_else(Backlog::new),
                buffered: if self.is_http2 { 0 } else { HTTP1_BUFFER },
            };
            let (mut head, events) = end_on(response, watch.ending(pipeline.clone())).into_parts();
            let events = body::guarded(events, guard);
            let websocket = self.websocket.zip(self.upgrade);
            let Some((handshake, upgrade)) =
                websocket.filter(|_| head.extensions.get::<Rewritten>().is_some())
            else {
                return Ok(Response::from_parts(head, unread::track(events, Some(share))));
            };
            handshake.accept(&mut head.status, &mut head.headers)?;
            let limit = Duration::from_secs(pipeline.current().config.timeouts.unread_seconds);
            let sending = async { websocket::serve(upgrade, unread::track(events, Some(share))).await };
            pipeline.tasks.spawn(unread::with_timeout(limit, Box::pin(sending)));
            return Ok(Response::from_parts(head, body::empty()));
        }
        if let Some(limit) = self.idle_timeout {
            response =
                response.map(|it| body::with_idle_timeout(it, limit, || warn_once("an answer fell silent")));
        }
        if let Some(accepted) =
            self.accept_encoding.filter(|_| response.extensions().get::<Rewritten>().is_some())
        {
            response = Box::pin(gzip::compress_if_large(response, accepted)).await?;
        }
        if !self.may_stay_unread {
            response = response.map(|body| unread::track(body, None));
        }
        Ok(response.map(|it| body::guarded(it, (guard, self.in_flight))))
    }
}

/// Copies bytes both ways until both sides have closed, or until a WebSocket watch's `ending` returns.
async fn tunnel(
    downstream: OnUpgrade,
    upstream: OnUpgrade,
    ending: Option<impl Future<Output = Ending>>,
    _guard: impl Send,
) {
    let _counted = Counted::new(&METRICS.tunnels);
    if let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) {
        let (mut downstream, mut upstream) = (TokioIo::new(downstream), TokioIo::new(upstream));
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut downstream, &mut upstream) => {}
            Some(_) = OptionFuture::from(ending) => {}
        }
    }
}
