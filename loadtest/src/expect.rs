//! Checks that a response's body is correct.

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use memchr::memmem;
use serde_json::Value;

use crate::{
    client::MAX_BODY,
    objects::{HIDDEN_MARK, SHOWN_MARK},
};

pub enum Expect {
    Bytes(Bytes),
    /// A complete list with this many shown objects and no hidden one. For lists too long to keep in memory.
    Shown(usize),
    /// JSON of this `kind`. For responses that change between requests.
    Kind(Value),
}

impl Expect {
    pub async fn check<B>(&self, mut body: B) -> Result<()>
    where
        B: Body<Data = Bytes, Error: std::error::Error + Send + Sync + 'static> + Unpin,
    {
        match self {
            Self::Bytes(expected) => {
                let mut rest = &expected[..];
                while let Some(frame) = body.frame().await {
                    let data = frame?.into_data().unwrap_or_default();
                    ensure!(
                        rest.starts_with(&data),
                        "the answer differs after byte {}",
                        expected.len() - rest.len()
                    );
                    rest = &rest[data.len()..];
                }
                ensure!(rest.is_empty(), "the answer lacks its last {} bytes", rest.len());
            }
            Self::Shown(expected) => {
                let (mut window, mut shown) = (Vec::new(), 0);
                while let Some(frame) = body.frame().await {
                    // Keeps one byte less than a mark from the previous frame. So a mark that is split over
                    // two frames is found, and none is counted twice.
                    window.drain(..window.len().saturating_sub(SHOWN_MARK.len() - 1));
                    window.extend_from_slice(&frame?.into_data().unwrap_or_default());
                    ensure!(
                        memmem::find(&window, HIDDEN_MARK.as_bytes()).is_none(),
                        "a hidden object passed"
                    );
                    shown += memmem::find_iter(&window, SHOWN_MARK).count();
                }
                ensure!(shown == *expected, "the list has {shown} objects, not {expected}");
                ensure!(window.ends_with(b"}}\n") || window.ends_with(b"]}\n"), "the list is cut");
            }
            Self::Kind(expected) => {
                let collected =
                    Limited::new(body, MAX_BODY).collect().await.map_err(anyhow::Error::from_boxed)?;
                let kind = &serde_json::from_slice::<Value>(&collected.to_bytes())?["kind"];
                ensure!(kind == expected, "the answer's kind is {kind}, not {expected}");
            }
        }
        Ok(())
    }
}

/// Asserts that `got` is what a consumer should see of `sent`, an object or a list.
pub fn is_replica_of(got: &[u8], sent: &[u8], cluster: &str) -> Result<()> {
    let objects = |raw: &[u8]| -> Result<Vec<Value>> {
        let mut value: Value = serde_json::from_slice(raw)?;
        Ok(value
            .get_mut("items")
            .and_then(Value::as_array_mut)
            .map(std::mem::take)
            .unwrap_or_else(|| vec![value]))
    };
    let (mut got, mut sent) = (objects(got)?, objects(sent)?);
    // The fake kcp's lists are not sorted, and a copy's are.
    for list in [&mut got, &mut sent] {
        list.sort_by_cached_key(|object| object["metadata"]["uid"].to_string());
    }
    sent.retain(|object| {
        object["metadata"]["namespace"].as_str().is_some_and(|name| name.starts_with("shown"))
    });
    ensure!(got.len() == sent.len(), "the replica has {} objects, not {}", got.len(), sent.len());
    for (got, mut sent) in got.into_iter().zip(sent) {
        let metadata = &mut sent["metadata"];
        // A real kcp makes up its logical cluster names.
        let is_fake = metadata["annotations"]["kcp.io/cluster"] == "provider";
        let cluster =
            if is_fake { cluster.into() } else { got["metadata"]["annotations"]["kcp.io/cluster"].clone() };
        ensure!(cluster != metadata["annotations"]["kcp.io/cluster"], "the replica names the provider");
        metadata["resourceVersion"] = got["metadata"]["resourceVersion"].clone();
        metadata["annotations"]["kcp.io/cluster"] = cluster;
        metadata["annotations"]["vwproxy/replica"] = "widgets".into();
        ensure!(got == sent, "the replica has {got} in place of {sent}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use http_body::Frame;
    use http_body_util::StreamBody;

    use super::*;
    use crate::objects;

    async fn passes(expect: &Expect, body: &[u8], size: usize) -> bool {
        let frames =
            body.chunks(size).map(|chunk| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(chunk))));
        expect.check(StreamBody::new(futures_util::stream::iter(frames))).await.is_ok()
    }

    #[tokio::test]
    async fn wrong_bodies_fail_however_they_are_split() {
        let unfiltered = objects::list(40, 9).concat();
        let mut good = Vec::new();
        vwproxy::bench::filter(&objects::list(40, 9), &objects::shown_namespaces(), |piece| {
            good.extend(piece)
        })
        .unwrap();
        let text = String::from_utf8(good.clone()).unwrap();
        let one_short = text.replacen(SHOWN_MARK, "\"other\":\"", 1);
        for size in [1, 7, 100_000] {
            for expect in [Expect::Bytes(good.clone().into()), Expect::Shown(20)] {
                assert!(passes(&expect, &good, size).await);
                for bad in [&unfiltered[..], &good[..good.len() - 2], one_short.as_bytes(), b""] {
                    assert!(!passes(&expect, bad, size).await);
                }
            }
        }
        assert!(passes(&Expect::Kind("WidgetList".into()), &good, 7).await);
        assert!(!passes(&Expect::Kind("WidgetList".into()), br#"{"kind":"Status"}"#, 7).await);
        assert!(is_replica_of(&good, &unfiltered, "me").is_ok());
        for bad in [&unfiltered[..], text.replace("16Gi", "17Gi").as_bytes()] {
            assert!(is_replica_of(bad, &unfiltered, "me").is_err());
        }
    }
}
