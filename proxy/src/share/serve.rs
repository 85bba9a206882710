//! Responds to a request that a Share may concern. Most turn out to concern none, and get the response that they would
//! get without Shares.

use std::sync::Arc;

use http::StatusCode;

use super::{Shares, claim::Wanted, consumer::Followed, reach::Consumer, rule::is_merged, watch::OpenWatch};
use crate::{
    api::{
        Response, Status,
        ending::end_on,
        request::{Document, Target, Verb},
    },
    exchange::{Exchange, Responding},
    replica::{Candidates, ReplicaSet, refuse_all_but_reads, split_own_request},
};

/// Responds as if there were no Shares.
pub type Otherwise<'a> = &'a (dyn Fn(Box<Exchange>) -> Responding<'a> + Sync + 'a);

impl Shares {
    pub async fn serve(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        config: &ReplicaSet,
        otherwise: Otherwise<'_>,
    ) -> Result<Response, Status> {
        let resource = match &exchange.info.target {
            Target::Resource(resource) => resource,
            Target::Discovery(document) => {
                let document = document.clone();
                return Box::pin(self.serve_document(exchange, document, config, otherwise)).await;
            }
            _ => return otherwise(exchange).await,
        };
        let (workspaces, verb, is_merged) =
            (&self.context.services.workspaces, resource.verb, is_merged(&resource.group));
        let written = (!verb.is_read())
            .then(|| workspaces.last_verified(exchange.workspace().ok()?).zip(Some(resource.clone())));
        let known =
            workspaces.followed_bindings(exchange.workspace()?).and_then(|(_, mut it)| it.current().ok());
        let has_none = known
            .as_ref()
            .is_some_and(|it| self.has_none(it, Wanted::Type(&resource.group, &resource.resource)));

        let outcome = match verb {
            // This watch has to end if the workspace asks for a Share later.
            Verb::Watch if is_merged => Box::pin(self.serve_shared(exchange, config, otherwise)).await,
            _ if has_none => otherwise(exchange).await,
            Verb::List if is_merged => Box::pin(self.serve_shared(exchange, config, otherwise)).await,
            _ if is_merged => Box::pin(self.serve_own_object_first(exchange, config, otherwise)).await,
            _ if known.is_some() && verb.is_read() => {
                Box::pin(self.serve_shared(exchange, config, otherwise)).await
            }
            _ => Box::pin(self.serve_own_type_first(exchange, config, otherwise)).await,
        };
        // Copies learn of a write before its caller does. After a server error, it may have been made too.
        let code = outcome.as_ref().map_or_else(|status| status.code, Response::status);
        if let Some((provider, written)) = written.flatten().filter(|_| !code.is_client_error()) {
            self.context.replicas.copies.note_providers_write(&provider.name, &written);
        }
        outcome
    }

    /// For a write, or a workspace whose bindings are not watched. Its own type always wins, so only its 404 leads to Shares.
    async fn serve_own_type_first(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        config: &ReplicaSet,
        otherwise: Otherwise<'_>,
    ) -> Result<Response, Status> {
        let again = exchange.without_body();
        let own = otherwise(exchange).await?;
        if own.status() != StatusCode::NOT_FOUND {
            return Ok(own);
        }
        let resource = again.resource()?;
        match self.replicas_for_request(&again, config).await? {
            Some((followed, replicas)) if !replicas.is_empty() => {
                refuse_all_but_reads(|| replicas[0].about(), resource)?;
                self.read(again, followed, replicas, otherwise).await
            }
            _ => Ok(own),
        }
    }

    /// Requests for the workspace's own ConfigMaps and Secrets depend on no Share.
    async fn serve_own_object_first(
        &self,
        exchange: Box<Exchange>,
        config: &ReplicaSet,
        otherwise: Otherwise<'_>,
    ) -> Result<Response, Status> {
        let (exchange, again) = split_own_request(exchange)?;
        let own = otherwise(exchange).await?;
        let Some(again) = again.filter(|_| own.status() == StatusCode::NOT_FOUND) else { return Ok(own) };
        match self
            .replicas_for_request(&again, config)
            .await
            .map(|found| found.map(|(_, it)| it).unwrap_or_default())
        {
            Ok(replicas) if replicas.is_empty() => Ok(own),
            replicas => self.context.replicas.serve_after_not_found(again, own, replicas).await,
        }
    }

    async fn serve_shared(
        self: &Arc<Self>,
        exchange: Box<Exchange>,
        config: &ReplicaSet,
        otherwise: Otherwise<'_>,
    ) -> Result<Response, Status> {
        match self.replicas_for_request(&exchange, config).await? {
            Some((followed, replicas)) => self.read(exchange, followed, replicas, otherwise).await,
            None => otherwise(exchange).await,
        }
    }

    async fn read(
        self: &Arc<Self>,
        mut exchange: Box<Exchange>,
        followed: Followed,
        replicas: Candidates,
        otherwise: Otherwise<'_>,
    ) -> Result<Response, Status> {
        let resource = exchange.resource()?;
        let may_change = resource.verb == Verb::Watch && (!replicas.is_empty() || is_merged(&resource.group));
        let watch = may_change.then(|| OpenWatch::new(self.clone(), followed, resource.clone(), &replicas));
        watch.as_ref().map(|watch| exchange.head.extensions.insert(watch.withdrawal.clone()));
        let response = match replicas.is_empty() {
            false => Box::pin(self.context.replicas.serve(exchange, replicas)).await?,
            true if may_change => exchange.without_tunnel(otherwise).await?,
            true => otherwise(exchange).await?,
        };
        Ok(match watch.filter(|_| response.status() == StatusCode::OK) {
            Some(watch) => end_on(response, watch.ending()),
            None => response,
        })
    }

    async fn serve_document(
        &self,
        exchange: Box<Exchange>,
        document: Document,
        config: &ReplicaSet,
        otherwise: Otherwise<'_>,
    ) -> Result<Response, Status> {
        let mut candidates = config.for_document(&document, &exchange.to);
        let describing = async {
            let Some(Followed { workspace, mut bindings, configured }) =
                self.follow(&exchange, candidates.clone()).await?
            else {
                return Ok::<_, Status>(Default::default());
            };
            let consumer =
                Consumer { workspace: &workspace, bindings: &bindings.current()?, configured: &configured };
            Ok(self.described(consumer, document.group()).await)
        };
        let (shared, errors) = describing.await.unwrap_or_else(|status| (Candidates::new(), vec![status]));
        if shared.is_empty() && errors.is_empty() {
            return otherwise(exchange).await;
        }
        candidates.extend(shared);
        self.context.replicas.serve_document(exchange, document, candidates, errors).await
    }

    /// `None` if the workspace can have no Shares.
    async fn replicas_for_request(
        &self,
        exchange: &Exchange,
        config: &ReplicaSet,
    ) -> Result<Option<(Followed, Candidates)>, Status> {
        let resource = exchange.resource()?;
        let finding = async {
            let configured =
                config.of_type(resource).filter(|it| it.may_serve(&exchange.to)).cloned().collect();
            let Some(mut followed) = self.follow(exchange, configured).await? else { return Ok(None) };
            let replicas = self.replicas_in(&mut followed, resource).await?;
            Ok(Some((followed, replicas)))
        };
        let status = match finding.await {
            Err(status) => status,
            found => return found,
        };
        if !is_merged(&resource.group)
            && let Some(workspace) = self.context.services.workspaces.last_verified(exchange.workspace()?)
            && let Ok(true) =
                Box::pin(self.serves_itself(&workspace, &resource.group, &resource.resource)).await
        {
            return Ok(None);
        }
        // A caller who would be refused learns nothing about Shares.
        Box::pin(exchange.authorize(&self.context.services, exchange.attributes()?)).await?;
        Err(status)
    }
}
