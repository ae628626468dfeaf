//! A coordinator without history copies a peer's before it ingests. The files carry their receipts, so the agents then
//! send exactly what the copy lacks.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_bytes::ByteBuf;
use ubdiag_protocol::files;

use crate::history::{FileId, History, path_of};
use crate::peers::{PeerRequest, Peers};
use crate::serve::Coordinator;

const CHUNK: u64 = 4 << 20;

/// If all coordinators have lost their history, none must wait for the others for ever.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn open_history(coordinator: &Coordinator, directory: &Path, cap_bytes: u64) -> Result<Arc<History>> {
    let (mut failure, mut patience_left) = (None, PATIENCE);
    for peer in coordinator.peers.addresses().iter().cycle() {
        if directory.exists() || patience_left.is_zero() {
            break;
        }
        failure = match copy(&coordinator.peers, peer, directory).await {
            Ok(bytes) => {
                tracing::info!("copied {bytes} bytes of history from {peer}");
                None
            }
            Err(error) => {
                tracing::warn!("cannot copy history from {peer}: {error:#}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                patience_left -= Duration::from_secs(1);
                Some(format!(
                    "no peer's history could be copied ({error:#}); to try again, delete {} and restart",
                    directory.display()
                ))
            }
        };
    }
    let history = tokio::task::block_in_place(|| History::open(directory, cap_bytes))?;
    failure.into_iter().for_each(|problem| history.report_problem("copy", problem));
    Ok(Arc::new(history))
}

async fn copy(peers: &Peers, peer: &str, directory: &Path) -> Result<u64> {
    let unfinished = directory.with_extension("copy");
    let _ = std::fs::remove_dir_all(&unfinished);
    files::create_private_directory(&unfinished)?;
    let copy_all = async {
        let listed: Vec<(FileId, u64)> = peers.call(peer, &PeerRequest::BeginCopy).await?;
        for &(file, length) in &listed {
            let path = path_of(&unfinished, file);
            let cannot_write = || format!("cannot write {}", path.display());
            let mut copy = std::fs::File::create(&path).with_context(cannot_write)?;
            for offset in (0..length).step_by(CHUNK as usize) {
                let request = PeerRequest::ReadCopy { file, offset, length: CHUNK.min(length - offset) as u32 };
                let bytes: ByteBuf = peers.call(peer, &request).await?;
                tokio::task::block_in_place(|| copy.write_all(&bytes)).with_context(cannot_write)?;
            }
            tokio::task::block_in_place(|| copy.sync_data()).with_context(cannot_write)?;
        }
        std::fs::rename(&unfinished, directory)?;
        Ok(listed.iter().map(|(_, length)| length).sum())
    };
    let copied = copy_all.await;
    let _ = peers.call::<()>(peer, &PeerRequest::EndCopy).await;
    let _ = std::fs::remove_dir_all(&unfinished);
    copied
}
