//! Takes a request through its policies, from the outside in: API sets, system bindings, admission.

use std::sync::Arc;

use http::{Method, StatusCode};

use super::{Generation, dispatch::dispatch};
use crate::{
    admission::list_classes,
    api::{Response, Status, request::Target},
    api_sets::{self, ApiSet},
    auth::Attributes,
    call::{Call, Head, Next},
    catalog::Subject,
    route::{self, Policies},
};

#[derive(Clone)]
struct Route {
    generation: Arc<Generation>,
    /// As in the plan.
    workspace: Option<String>,
    policies: Arc<Policies>,
}

pub async fn serve(
    generation: Arc<Generation>,
    call: Box<Call>,
    workspace: Option<String>,
    policies: Box<Policies>,
) -> Result<Response, Status> {
    let route = Route { generation, workspace, policies: policies.into() };
    let (head, content) = Head::of(call, route.workspace.clone());
    let (subject, policies) = (route.subject(&head), &route.policies);
    let set = ApiSet::of(&subject, &policies.api_sets).await?;
    match (&head.info.target, set) {
        (Target::Resource(resource), Some(_)) => Err(api_sets::refuse(&subject, &head, resource).await),
        (Target::Resource(resource), None) if !policies.system_bindings.is_empty() => {
            let (system, request) = (&route.generation.system_bindings, (head.clone(), content));
            system
                .serve(&subject, &policies.system_bindings, request, resource, route.features(), |next| {
                    route.admitted(next)
                })
                .await
        }
        (Target::Discovery(document), Some(set)) => set.serve(&head, document, &route.documents()).await,
        (Target::Discovery(_), None) => route.documents()(head.with("")).await,
        (Target::Classes, _) if matches!(head.method, Method::GET | Method::HEAD) => {
            list_classes(&subject, &policies.judges.classes).await
        }
        (Target::Classes, _) => Err(Status::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "classes are set in vwproxy's config, and can only be read here",
        )),
        _ => route.admitted(route.features())(head.with_body(content)).await,
    }
}

impl Route {
    fn subject(&self, head: &Head) -> Subject<'_> {
        let (Generation { replicas, config, .. }, workspace) = (&*self.generation, &self.policies.workspace);
        Subject {
            catalog: &replicas.catalog,
            config,
            workspace,
            entry: head.review(workspace, Attributes::entry()),
        }
    }

    /// The way of a request that has no policy.
    fn features(&self) -> Next {
        self.step(|route, call| async move {
            let action = route::action(&route.generation.config, &call.info, route.workspace.as_deref())?;
            dispatch(&route.generation, call, action).await
        })
    }

    fn documents(&self) -> Next {
        self.step(|route, call| async move {
            let (head, _) = Head::of(call, route.workspace.clone());
            let (Target::Discovery(document), candidates) =
                (&head.info.target, &route.policies.system_bindings)
            else {
                return Err(Status::no_such_resource());
            };
            route
                .generation
                .system_bindings
                .serve_document(&route.subject(&head), candidates, &head, document, &route.features())
                .await
        })
    }

    fn admitted(&self, next: Next) -> Next {
        if self.policies.judges.is_empty() {
            return next;
        }
        self.step(move |route, call| {
            let next = next.clone();
            async move {
                let (head, content) = Head::of(call, route.workspace.clone());
                let subject = route.subject(&head);
                let panel = route.generation.admission.panel(&subject, &route.policies.judges).await?;
                panel.admit(&subject, &head, content, &next).await
            }
        })
    }

    fn step<F>(&self, step: impl Fn(Self, Box<Call>) -> F + Send + Sync + 'static) -> Next
    where
        F: Future<Output = Result<Response, Status>> + Send + 'static,
    {
        let route = self.clone();
        Arc::new(move |call| Box::pin(step(route.clone(), call)))
    }
}
