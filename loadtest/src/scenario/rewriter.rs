//! Compares the speed of the JSON rewriter, run in this process, with a round trip through
//! `serde_json::Value`.

use std::{hint::black_box, time::Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use serde_json::Value;
use vwproxy::bench;

use super::Run;
use crate::{expect::is_replica_of, objects, report::Bound::AtLeast};

const TABLE: &str = "The rewriter alone";
const SPEED: &str = "MB/s";
/// The default size of an HTTP/2 DATA frame.
const CHUNK: usize = 16 << 10;
const PATH: &str = "root:tenants:consumer";

type Sink<'a> = &'a mut dyn FnMut(Vec<u8>);
type Work<'a> = &'a dyn Fn(Sink<'_>) -> Result<()>;

pub fn run(run: &mut Run) -> Result<()> {
    let (list, namespaces) = (objects::list(run.sizes.objects, 9).concat(), objects::shown_namespaces());
    let chunks: Vec<Bytes> = list.chunks(CHUNK).map(Bytes::copy_from_slice).collect();
    let filter = |sink: Sink<'_>| bench::filter(&chunks, &namespaces, sink);
    let stamp = |sink: Sink<'_>| bench::stamp(&chunks, PATH, sink);
    let round_trip =
        |sink: Sink<'_>| Ok(serde_json::to_vec(&serde_json::from_slice::<Value>(&list)?).map(sink)?);

    let (mut filtered, mut stamped) = (Vec::new(), Vec::new());
    filter(&mut |piece| filtered.extend(piece))?;
    stamp(&mut |piece| stamped.extend(piece))?;
    is_replica_of(&filtered, &list, "me")?;
    let mut expected: Value = serde_json::from_slice(&list)?;
    for item in expected["items"].as_array_mut().into_iter().flatten() {
        item["metadata"]["annotations"]["kcp.io/path"] = PATH.into();
    }
    ensure!(serde_json::from_slice::<Value>(&stamped)? == expected, "the stamped list is wrong");

    let subjects: [(&str, Work<'_>); 3] =
        [("Value round trip", &round_trip), ("filtering", &filter), ("stamping", &stamp)];
    for _ in 0..run.sizes.rounds {
        for (name, work) in subjects {
            let (started, mut bytes) = (Instant::now(), 0);
            while started.elapsed() < run.sizes.time / 2 {
                work(&mut |piece| drop(black_box(piece)))?;
                bytes += list.len();
            }
            run.report.add(TABLE, name, SPEED, bytes as f64 / 1e6 / started.elapsed().as_secs_f64());
        }
    }
    for (name, _) in &subjects[1..] {
        let ratio =
            run.report.median(TABLE, name, SPEED)? / run.report.median(TABLE, subjects[0].0, SPEED)?;
        run.report.target(
            format!("The rewriter's speed at {name} ÷ a Value round trip"),
            ratio,
            AtLeast(8.0),
        );
    }
    Ok(())
}
