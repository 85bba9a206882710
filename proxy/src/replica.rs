//! Serves a provider's objects in a consumer: read from a replica's source, or filtered in place.

mod consumers;
mod copy;
mod cursor;
mod discovery;
mod explain;
mod in_place;
mod merge;
mod observed;
mod options;
mod own_first;
mod page;
mod present;
mod probe;
mod read;
mod read_only;
mod reads;
mod relists;
mod rule;
mod sent_objects;
mod serve;
mod source;
mod status;
mod view;
mod virtuals;
mod watch;

use std::sync::Arc;

use consumers::OwnTypes;
pub use consumers::ReplicaMatch;
use copy::Copies;
pub use copy::IDLE_PERIOD;
pub use cursor::{Cursor, ViewCursor};
pub use explain::{Explanation, Failure};
pub use own_first::split_own_request;
#[cfg(any(test, feature = "fuzz"))]
pub use present::filter_list;
#[cfg(feature = "bench")]
pub use present::filter_list_for;
pub use read_only::refuse_all_but_reads;
use relists::Relists;
pub use rule::{Candidates, Replica, ReplicaSet};
use source::{Feeds, SmallLists, Sources};
pub use source::{SourceError, SourceInfo, user_of};
pub use view::Withdrawal;
use view::{Dispatchers, Pool};
use virtuals::Virtuals;

use crate::exchange::Services;
pub use crate::workspace::Freshness;

/// The caches and shared watches behind all replicas. Their keys come from a replica's spec and
/// never from its place in the config, so they stay valid when the config is reloaded.
pub struct Replicas {
    pub sources: Arc<Sources>,
    pub copies: Copies,
    pub relists: Relists,
    services: Arc<Services>,
    own_types: OwnTypes,
    virtuals: Virtuals,
    openapi: discovery::OpenApiCache,
    feeds: Feeds,
    small_lists: SmallLists,
    pool: Arc<Pool>,
    dispatchers: Dispatchers,
}

impl Replicas {
    /// Takes over the shared watches of `previous`, which stay valid when a server is added or removed.
    pub fn new(services: Arc<Services>, previous: Option<&Self>) -> Arc<Self> {
        let sources = Arc::new(Sources::new(services.workspaces.clone(), services.limits.clone()));
        let feeds = previous.map(|previous| previous.feeds.clone()).unwrap_or_default();
        // Open watches would otherwise keep the old copies in memory beside the new ones.
        previous.inspect(|previous| previous.copies.retain(&ReplicaSet::default()));
        Arc::new(Self {
            copies: Copies::new(sources.clone(), feeds.clone(), services.limits.clone()),
            sources,
            relists: Relists::new(services.limits.clone()),
            own_types: OwnTypes::default(),
            virtuals: Virtuals::new(services.workspaces.clone()),
            openapi: Default::default(),
            feeds,
            small_lists: SmallLists::new(),
            pool: Pool::new(services.limits.clone()),
            dispatchers: Dispatchers::default(),
            services,
        })
    }
}
