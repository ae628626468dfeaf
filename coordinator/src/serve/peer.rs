//! Answers to other coordinators.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde_bytes::ByteBuf;
use ubdiag_protocol::message::{Answer, Response};
use ubdiag_protocol::report::CoordinatorHealth;
use ubdiag_protocol::{RELEASE, codec};

use super::Coordinator;
use crate::history::{Catalog, FileId};
use crate::peers::{PeerRequest, Pulse};

const LONGEST_READ: u32 = 16 << 20;

/// The history that a peer is copying. Holding it keeps its files readable after they are dropped.
pub type Copy = Arc<Mutex<Option<Arc<Catalog>>>>;

fn encoded(value: &impl Serialize) -> Result<ByteBuf, String> {
    Ok(codec::encode(value).into())
}

impl Coordinator {
    pub(super) async fn answer_peer(&self, request: &[u8], copy: &Copy) -> Answer {
        let bytes = match codec::decode(request).map_err(|error| error.to_string())? {
            PeerRequest::Raft { to, rpc } => self.control.serve(to, *rpc).await,
            PeerRequest::Change(change) => encoded(&self.control.lead(change).await),
            PeerRequest::Pulse => {
                let (revision, is_leader) = (self.state.borrow().revision, self.control.is_leader());
                encoded(&Pulse { revision, is_leader, time: self.clock.read() })
            }
            PeerRequest::State => encoded(&*self.state.borrow()),
            PeerRequest::Health => encoded(&self.health()),
            PeerRequest::BeginCopy => {
                let catalog = self.history().map_err(|closing| closing.1)?.0.view().catalog;
                encoded(&Vec::from_iter(copy.lock().insert(catalog).files().map(|file| (file.id, file.length))))
            }
            PeerRequest::ReadCopy { file, offset, length } => {
                let catalog = copy.lock().clone().ok_or("no copy has begun")?;
                let read = tokio::task::spawn_blocking(move || read(&catalog, file, offset, length)).await;
                encoded(&read.map_err(|error| error.to_string())??)
            }
            PeerRequest::EndCopy => encoded(&drop(copy.lock().take())),
        };
        bytes.map(Response::Peer)
    }

    pub fn health(&self) -> CoordinatorHealth {
        let (history, loading) =
            (self.history.get().map(|(history, _)| history), "it is loading its history".to_owned());
        let view = history.map(|history| history.view()).unwrap_or_default();
        CoordinatorHealth {
            version: RELEASE.into(),
            connected_nodes: self.nodes.connections().len() as u32,
            history: view.catalog.span(),
            history_bytes: view.catalog.bytes(),
            history_cap_bytes: history.map_or(0, |history| history.cap_bytes),
            problems: view
                .problems
                .into_values()
                .chain(self.control.failure())
                .chain(history.is_none().then_some(loading))
                .collect(),
        }
    }
}

fn read(catalog: &Catalog, id: FileId, offset: u64, length: u32) -> Result<ByteBuf, String> {
    let file = catalog.files().find(|file| file.id == id).ok_or("no such file")?;
    let mut bytes = vec![0; length.min(LONGEST_READ) as usize];
    file.read_at(&mut bytes, offset).map_err(|error| error.to_string())?;
    Ok(bytes.into())
}
