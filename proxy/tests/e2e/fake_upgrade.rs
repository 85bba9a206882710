//! What clients hold from an earlier release.

use crate::harness::{fake::*, *};

/// The version that commit 5eb9d6a gives a list in this scenario.
const RELEASED_CURSOR: &str = "1000000000000000000500005572807562848083135";

pub async fn a_released_cursor_still_resumes() {
    for url in [WIDGETS, "/apis/example.io/v1/namespaces/both/widgets"] {
        let (fake, _proxy, via) = Fake::scene(json!({})).await;
        fake.list("/widgets", list(&[object("both", "old", 3)], 10));
        assert_eq!(version(&via.read(url).await), RELEASED_CURSOR);
        let mut watch = via.watch(&format!("{url}?watch=1&resourceVersion={RELEASED_CURSOR}")).await;
        fake.feed("/widgets?").await.event("ADDED", object("both", "new", 11)).await;
        watch.expect("ADDED new").await;
    }
}
