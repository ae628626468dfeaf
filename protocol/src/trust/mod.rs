//! Who is who: roles, names, keys, certificates and tokens.
//!
//! A key is made where it is used and never moves. Enrolment binds a name to it. Each coordinator signs with a CA key of
//! its own, and clients trust coordinators by the fingerprints of those CAs.

mod certificate;
mod credentials;
mod token;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use certificate::{Authority, Key, LIFETIME, Leaf, PublicKey, SERVER_NAME, fingerprint};
pub use credentials::Credentials;
pub use token::{Secret, Token};

/// SHA-256.
pub type Digest = [u8; 32];

pub fn digest(bytes: &[u8]) -> Digest {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    std::array::from_fn(|at| digest.as_ref()[at])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Agent,
    Coordinator,
    Viewer,
    Admin,
}

impl Role {
    pub fn name(self) -> &'static str {
        ["agent", "coordinator", "viewer", "admin"][self as usize]
    }

    /// Each role's names have a shape of their own, so that no node can take a coordinator's or an operator's.
    pub fn check_name(self, name: &str) -> Result<(), String> {
        let (marker, extra, shape) = match self {
            Role::Agent => (None, "", "letters, digits, '.', '_' and '-'"),
            Role::Coordinator => (Some(':'), ":[]", "the form HOST:PORT"),
            Role::Viewer | Role::Admin => (Some('@'), "@", "the form USER@HOST"),
        };
        let is_valid = (1..=128).contains(&name.len())
            && marker.is_none_or(|marker| name.contains(marker))
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter) || extra.contains(letter));
        if is_valid { Ok(()) } else { Err(format!("invalid {self} name {name:?}: use {shape}, up to 128 bytes")) }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let roles = [Role::Agent, Role::Coordinator, Role::Viewer, Role::Admin];
        roles.into_iter().find(|role| role.name() == text).ok_or("expected agent, coordinator, viewer or admin")
    }
}

/// The coordinators, as a client needs to know them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    /// Grows with each change, so that a coordinator that lags cannot undo one.
    pub revision: u64,
    pub addresses: Vec<String>,
    /// The fingerprints of their CAs.
    pub authorities: Vec<Digest>,
}
