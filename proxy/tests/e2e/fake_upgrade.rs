//! What clients hold from an earlier release.

use crate::harness::{fake::*, *};

/// The versions of a list of all namespaces and of one, as commit 5eb9d6a gives them in this scenario.
const RELEASED_CURSORS: [(&str, &str); 2] =
    [(WIDGETS, "PIN0"), ("/apis/example.io/v1/namespaces/both/widgets", "PIN1")];

pub async fn a_released_cursor_still_resumes() {
    for (url, cursor) in RELEASED_CURSORS {
        let (fake, _proxy, via) = Fake::scene(json!({})).await;
        fake.list("/widgets", list(&[object("both", "old", 3)], 10));
        assert_eq!(version(&via.read(url).await), cursor);
        let mut watch = via.watch(&format!("{url}?watch=1&resourceVersion={cursor}")).await;
        fake.feed("/widgets?").await.event("ADDED", object("both", "new", 11)).await;
        watch.expect("ADDED new").await;
    }
}
