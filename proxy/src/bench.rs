//! The rewriter with no I/O around it, for `loadtest/` to time. No part of the public surface.

use anyhow::Result;
use bytes::Bytes;

use crate::{
    replica::filter_list_for,
    rewrite::{ListSplitter, ListWriter, Split},
    stamp::{parse_items, write_parts},
};

/// Gives `sink` a list as the cluster `me` sees it of the replica `widgets`.
pub fn filter(chunks: &[Bytes], namespaces: &[String], sink: impl FnMut(Vec<u8>)) -> Result<()> {
    Ok(filter_list_for(chunks.iter().cloned(), namespaces, sink)?)
}

/// Gives `sink` a list with `path` on each object.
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
