//! The access log: who asked for what, and which replica answered.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::{HeaderValue, response::Parts};

use crate::{
    api::{
        Request,
        request::Resource,
        trace::{AUDIT_ID, Trace},
    },
    auth::{Caller, Names},
    call::Call,
    config::AccessLog,
    route::Plan,
    workspace::Backend,
};

const MAX_TEXT: usize = 1024;

pub struct Entry {
    access: AccessLog,
    peer: IpAddr,
    method: http::Method,
    /// Without the query, in which some clients put credentials.
    path: String,
    /// Unset for a request that was refused before it was understood.
    asked: Option<Asked>,
}

struct Asked {
    caller: Caller,
    backend: Arc<Backend>,
    workspace: Option<String>,
    resource: Option<Resource>,
}

impl Entry {
    pub fn begin(access: AccessLog, request: &Request, peer: IpAddr) -> Option<Box<Self>> {
        let entry = || Self {
            access,
            peer,
            method: request.method().clone(),
            path: cut(request.uri().path()).into(),
            asked: None,
        };
        (access != AccessLog::None).then(|| Box::new(entry()))
    }

    pub fn note(&mut self, call: &Call, plan: &Plan) {
        self.asked = Some(Asked {
            caller: Caller::of(call.request.headers()),
            backend: call.backend.clone(),
            workspace: plan.workspace.clone(),
            resource: call.info.resource().cloned(),
        });
    }

    /// Called before the answer leaves, so that nothing is read without its line.
    pub async fn write(self, names: &Names, route: &str, head: &Parts, trace: &Trace, took: Duration) {
        let (Self { access, peer, method, path, asked }, code, replica) =
            (self, head.status, trace.replica.get());
        if access != AccessLog::All && replica.is_none() {
            return;
        }
        // After these, asking who it was would fail too, or add to a flood.
        let ask = !matches!(code.as_u16(), 401 | 429 | 502..=504);
        let user = match &asked {
            Some(Asked { caller, backend, workspace, .. }) => {
                names.of(caller, backend, workspace.as_deref().unwrap_or("root"), ask).await
            }
            None => None,
        };
        let resource = asked.as_ref().and_then(|asked| asked.resource.as_ref());
        let impersonated = asked.as_ref().and_then(|asked| asked.caller.headers.get("impersonate-user"));
        let text = |value: Option<&HeaderValue>| {
            value.map(|value| cut(&String::from_utf8_lossy(value.as_bytes())).to_owned())
        };
        tracing::info!(
            user,
            impersonated = text(impersonated),
            workspace = asked.as_ref().and_then(|asked| asked.workspace.as_deref().map(cut)),
            replica,
            verb = resource.map(|resource| resource.verb.as_str()),
            namespace = resource.and_then(|resource| resource.namespace.as_deref().map(cut)),
            name = resource.and_then(|resource| resource.name.as_deref().map(cut)),
            method = cut(method.as_str()),
            path,
            route,
            code = code.as_u16(),
            ms = took.as_millis() as u64,
            peer = %peer,
            audit_id = text(head.headers.get(AUDIT_ID)),
            traceparent = text(trace.parent.as_ref()),
            "access"
        );
    }
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}
