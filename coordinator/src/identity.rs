//! This coordinator's address, keys and CA.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ubdiag_protocol::files::{self, Format};
use ubdiag_protocol::link;
use ubdiag_protocol::trust::{Authority, Credentials, Key, Members, PublicKey, Role};

const AUTHORITY_FORMAT: Format = Format { magic: *b"ubdiagCA", version: 1 };

pub struct Identity {
    /// The name is the address that others dial. The members and the certificate are those of its enrolment.
    pub credentials: Credentials,
    pub path: PathBuf,
    pub public_key: PublicKey,
    pub authority: Authority,
}

impl Identity {
    pub fn load(directory: &Path) -> Result<Option<Self>> {
        let Some(credentials) = Credentials::load(&directory.join("identity.toml"))? else { return Ok(None) };
        anyhow::ensure!(
            credentials.role == Role::Coordinator,
            "{} is the data directory of an {}",
            directory.display(),
            credentials.role
        );
        let path = directory.join("authority.key");
        let key = AUTHORITY_FORMAT.load(&path)?.with_context(|| format!("{} is missing", path.display()))?;
        Self::new(directory, credentials, &key).map(Some)
    }

    /// `members` are whom to ask about the cluster: those of a token, or nobody else for a new cluster.
    pub fn create(directory: &Path, address: String, members: Option<Members>) -> Result<Self> {
        let key = Key::generate()?;
        let alone = || Members { addresses: vec![address.clone()], ..Members::default() };
        let credentials = Credentials::unenrolled(Role::Coordinator, address.clone(), members.unwrap_or_else(alone))?;
        files::replace(&directory.join("authority.key"), &AUTHORITY_FORMAT.encode(&key))?;
        let identity = Self::new(directory, credentials, &key)?;
        identity.credentials.save(&identity.path)?;
        Ok(identity)
    }

    fn new(directory: &Path, credentials: Credentials, authority: &Key) -> Result<Self> {
        let (path, public_key) = (directory.join("identity.toml"), credentials.key.public()?);
        Ok(Self { credentials, path, public_key, authority: Authority::new(authority)? })
    }

    pub fn address(&self) -> &str {
        &self.credentials.name
    }

    /// Whether it was made to join a cluster, and not to found one.
    pub fn is_joiner(&self) -> bool {
        !self.credentials.members.authorities.is_empty()
    }

    /// A rebuilt coordinator has a new key, and so is never taken for the one that it replaces.
    pub fn raft_id(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|at| self.public_key.0[at]))
    }

    /// From its own CA, so renewal needs nobody else.
    pub fn fresh_certificate(&self, now: u64) -> Result<Vec<u8>> {
        self.authority.issue_to_serve(&self.public_key, self.address(), now)
    }

    pub fn server_config(&self, now: u64) -> Result<quinn::ServerConfig> {
        link::server_config(&self.credentials.key, self.fresh_certificate(now)?, self.authority.certificate().to_vec())
    }
}

/// The address that others can reach a socket at: its own, or for a wildcard that of the first real interface.
pub fn default_address(bound: SocketAddr) -> Result<String> {
    if !bound.ip().is_unspecified() {
        return Ok(bound.to_string());
    }
    let interfaces = if_addrs::get_if_addrs().context("cannot list this host's addresses; pass --advertise")?;
    let usable = interfaces
        .iter()
        .filter(|interface| !interface.is_link_local() && (bound.is_ipv6() || interface.ip().is_ipv4()));
    let first =
        usable.min_by_key(|interface| (interface.is_loopback(), !interface.is_oper_up(), interface.ip().is_ipv6()));
    Ok(SocketAddr::new(first.context("this host has no address; pass --advertise")?.ip(), bound.port()).to_string())
}
