//! Working out, from the files alone, what history there is.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ubdiag_protocol::files;

use super::ReceiptsByNode;
use super::block::{Block, NodeInfo};
use super::catalog::Catalog;
use super::file::{EXTENSION, File, FileId, ReadError, path_of};

pub struct Loaded {
    pub catalog: Catalog,
    pub held: ReceiptsByNode,
    pub next_file: FileId,
    pub damage: Option<String>,
}

pub fn load(directory: &Path) -> Result<Loaded> {
    files::create_private_directory(directory)?;
    let (mut blocks, mut next_file, mut damage) = (Vec::new(), 0, None);
    let mut nodes = HashSet::<Arc<NodeInfo>>::new();
    for entry in std::fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(".tmp") {
            let _ = std::fs::remove_file(entry.path());
        }
        let Some((Ok(id), extension)) = name.split_once('.').map(|(id, extension)| (id.parse::<FileId>(), extension))
        else {
            continue;
        };
        next_file = next_file.max(id + 1);
        if extension != EXTENSION {
            continue;
        }
        match File::open(directory, id) {
            Ok((file, mut indexes)) => {
                // Every block names its nodes. In memory they share one copy.
                for (node, _) in indexes.iter_mut().flat_map(|index| &mut index.nodes) {
                    match nodes.get(node) {
                        Some(known) => *node = known.clone(),
                        None => drop(nodes.insert(node.clone())),
                    }
                }
                blocks.extend(file.blocks(indexes));
            }
            Err(error) if error.is_damage() => damage = Some(set_aside(directory, &error)),
            Err(error) => return Err(error.into()),
        }
    }
    let (catalog, held, more_damage) = assemble(directory, blocks);
    Ok(Loaded { catalog, held, next_file, damage: more_damage.or(damage) })
}

/// Finds the roots among `blocks`. Also returns a message if it had to set a file aside.
pub fn assemble(directory: &Path, mut blocks: Vec<Arc<Block>>) -> (Catalog, ReceiptsByNode, Option<String>) {
    blocks.sort_by_key(|block| (Reverse(block.index.tier), block.id));
    let mut damage = None;
    loop {
        match try_assemble(&blocks) {
            Ok((catalog, held)) => return (catalog, held, damage),
            Err(error) => {
                blocks.retain(|block| block.id.0 != error.id);
                damage = Some(set_aside(directory, &error));
            }
        }
    }
}

/// `blocks` go from coarse to fine.
fn try_assemble(blocks: &[Arc<Block>]) -> Result<(Catalog, ReceiptsByNode), ReadError> {
    let children: HashSet<_> = blocks.iter().flat_map(|block| &block.index.children).collect();
    let (mut catalog, mut held) = (Catalog::default(), ReceiptsByNode::new());
    for block in blocks {
        let receipts = if children.contains(&block.id) { Vec::new() } else { block.receipts()? };
        let by_node = || block.index.nodes.iter().map(|(node, _)| &node.name).zip(&receipts);
        // Its parent may be gone while its grandparent, which holds the same batches, is not.
        let is_root = by_node().next().is_some_and(|(node, receipts)| {
            receipts
                .ranges()
                .any(|(incarnation, range)| !held.get(node).is_some_and(|held| held.covers(incarnation, &range)))
        });
        for (node, receipts) in by_node().filter(|_| is_root) {
            let held = held.entry(node.clone()).or_default();
            receipts.ranges().for_each(|(incarnation, sequences)| held.insert(incarnation, sequences));
        }
        catalog.insert(block.clone(), !is_root);
    }
    Ok((catalog, held))
}

/// Renames the file, for whoever wants to look at it, and says so.
pub fn set_aside(directory: &Path, error: &ReadError) -> String {
    let path = path_of(directory, error.id);
    let _ = std::fs::rename(&path, path.with_extension("damaged"));
    let problem = format!("{error}; it is set aside, and what no other file or spool holds shows as a gap");
    tracing::error!("{problem}");
    problem
}
