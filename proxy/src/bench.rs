//! Runs the rewriter without I/O, so that `loadtest/` can time it. This is not a public API.

use anyhow::Result;
use bytes::Bytes;

use crate::{
    replica::filter_list_for,
    rewrite::{ListSplitter, ListWriter, Split},
    stamp::{parse_items, write_parts},
};

/// Filters a list as the replica `widgets` for the cluster `me`, which has `namespaces`. The output goes to
/// `sink`.
pub fn filter(chunks: &[Bytes], namespaces: &[String], sink: impl FnMut(Vec<u8>)) -> Result<()> {
    Ok(filter_list_for(chunks.iter().cloned(), namespaces, sink)?)
}

/// Adds the annotation `kcp.io/path` to each object of a list. The output goes to `sink`.
pub fn stamp(chunks: &[Bytes], path: &str, mut sink: impl FnMut(Vec<u8>)) -> Result<()> {
    let (mut splitter, mut list) = (ListSplitter::default(), ListWriter::default());
    for chunk in chunks {
        let mut parts = Vec::new();
        splitter.push(chunk.clone(), &mut parts)?;
        sink(write_parts(&mut list, &parts, &parse_items(&parts)?, |_| Ok(Some(path)))?);
    }
    splitter.finish()?;
    sink(list.finish());
    Ok(())
}
