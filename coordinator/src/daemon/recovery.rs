//! `--recover`: from a backup, or from the survivor of a lost quorum, to a cluster of one.
//!
//! It only prepares the data directory, so that it cannot be left among a service's options by mistake.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ubdiag_protocol::clock::{SECOND_NS, wall_ns};
use ubdiag_protocol::message::Hello;
use ubdiag_protocol::trust::{Credentials, Members, Role};
use ubdiag_protocol::{files, link};

use super::{DATABASE, SALVAGED};
use crate::control::{self, State};
use crate::identity::Identity;

/// Each step can be repeated, so a recovery that is interrupted loses nothing.
pub async fn prepare(directory: &Path, address: String) -> Result<()> {
    let identity =
        Identity::load(directory)?.with_context(|| format!("{} holds no coordinator", directory.display()))?;
    let (database, salvaged) = (directory.join(DATABASE), directory.join(SALVAGED.0));
    // The same CA, which clients trust. A new key, so that old coordinators that come back take it for a stranger.
    let renewed = Credentials::unenrolled(
        Role::Coordinator,
        address.clone(),
        Members { addresses: vec![address], ..Members::default() },
    )?;
    if !salvaged.exists() {
        let state = if database.exists() { control::salvage(&database)? } else { State::default() };
        ensure!(state.revision > 0, "{} holds no cluster to recover", database.display());
        let certificate = Some(identity.fresh_certificate(wall_ns() / SECOND_NS)?);
        let credentials = Credentials { members: state.members(), certificate, ..identity.credentials.clone() };
        if let Ok(session) = link::dial_any(&credentials.members.addresses, &credentials, &Hello::Client).await {
            bail!(
                "the coordinator {} is running; stop all of them first, or if they have a quorum, join them anew",
                session.address
            );
        }
        files::replace(&salvaged, &SALVAGED.1.encode(&state))?;
    }
    renewed.save(&identity.path)?;
    if database.exists() {
        std::fs::rename(&database, database.with_extension("before-recovery"))?;
    }
    tracing::info!("from its next start, without --recover, {} is the cluster's only coordinator", renewed.name);
    Ok(())
}
