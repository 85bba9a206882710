//! Bounds the memory of all request bodies that are buffered at once.

use bytes::Bytes;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::BodyExt;

use crate::{
    api::{Body, Status},
    fair_semaphore::{FairPermit, FairSemaphore},
    metrics::METRICS,
};

/// Has one permit for each byte.
pub struct BodyBudget(FairSemaphore);

/// A body that counts against the budget until the last reference to it is dropped.
struct Buffered(Vec<u8>, FairPermit);

impl BodyBudget {
    pub fn new(total_bytes: usize, bytes_per_workspace: usize) -> Self {
        Self(FairSemaphore::new(total_bytes, bytes_per_workspace))
    }

    /// Refuses with 429 if the budget is used up. Waiting could deadlock: an unread body fills the
    /// HTTP/2 window of a connection whose other requests hold the budget.
    pub async fn read(&self, workspace: &str, mut body: Body, max_bytes: usize) -> Result<Bytes, Status> {
        let too_large = || {
            Status::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the request's body has more than {max_bytes} bytes"),
            )
        };
        let declared = body.size_hint().exact();
        let reserved = declared.map_or(Ok(max_bytes), usize::try_from).ok().filter(|size| *size <= max_bytes);
        let reserved = reserved.ok_or_else(too_large)?;
        let Some(permit) = self.0.try_acquire_many(workspace, reserved as u32) else {
            METRICS.throttled.of("bufferedBodies").inc();
            return Err(Status::too_many(
                "too many large writes are waiting for vwproxy's policies; try again",
            ));
        };
        let mut buffered = Buffered(Vec::with_capacity(declared.map_or(0, |_| reserved)), permit);
        while let Some(frame) = body.frame().await {
            let frame = frame
                .map_err(|error| Status::bad_request(format!("cannot read the request body: {error}")))?;
            let data = frame.into_data().unwrap_or_default();
            if buffered.0.len() + data.len() > reserved {
                return Err(too_large());
            }
            buffered.0.extend_from_slice(&data);
        }
        buffered.1.release(reserved - buffered.0.len());
        Ok(Bytes::from_owner(buffered))
    }
}

impl AsRef<[u8]> for Buffered {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
