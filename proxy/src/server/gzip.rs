//! Compresses large answers that the proxy has written. Those that pass are upstream's to compress.

use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::BodyExt;

use crate::api::{
    Body, Response, Status,
    body::{self, BoxError},
};

/// The API server's own threshold.
const MIN_BYTES: usize = 128 << 10;
/// How much is compressed before other requests get their turn.
const STEP: usize = 64 << 10;

pub fn is_accepted(headers: &HeaderMap) -> bool {
    let values = headers.get_all(header::ACCEPT_ENCODING).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|coding| {
        let (name, parameter) = coding.split_once(';').unwrap_or((coding, ""));
        let quality = parameter.trim().strip_prefix("q=").and_then(|quality| quality.parse::<f32>().ok());
        name.trim().eq_ignore_ascii_case("gzip") && quality != Some(0.0)
    })
}

/// Waits for enough of the body to know whether it is large.
pub async fn if_large(response: Response) -> Result<Response, Status> {
    let (mut head, mut content) = response.into_parts();
    head.headers.append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    let mut start = Vec::new();
    while start.len() < MIN_BYTES {
        let broken = |error| {
            Status::new(StatusCode::BAD_GATEWAY, format!("vwproxy: upstream's answer failed: {error}"))
        };
        match next(&mut content).await.map_err(broken)? {
            Some(data) => start.extend_from_slice(&data),
            None => return Ok(Response::from_parts(head, body::full(start))),
        }
    }
    head.headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    let compressed = body::streamed(async move |writer| {
        let (mut encoder, mut data) =
            (GzEncoder::new(Vec::new(), Compression::fast()), Some(Bytes::from(start)));
        while let Some(chunk) = data {
            for step in chunk.chunks(STEP) {
                encoder.write_all(step)?;
                writer.send(std::mem::take(encoder.get_mut())).await?;
            }
            data = next(&mut content).await?;
        }
        Ok::<_, BoxError>(writer.send(encoder.finish()?).await?)
    });
    Ok(Response::from_parts(head, compressed))
}

async fn next(body: &mut Body) -> Result<Option<Bytes>, BoxError> {
    Ok(body.frame().await.transpose()?.map(|frame| frame.into_data().unwrap_or_default()))
}
