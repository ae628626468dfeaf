//! The file that makes its holder a member: an agent's `identity.toml`, or an operator's `cluster.toml`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::{Key, Members, Role};
use crate::files::{self, FormatError};
use crate::message::Welcome;

const FORMAT: u16 = 1;

#[derive(Clone)]
pub struct Credentials {
    pub role: Role,
    pub name: String,
    pub members: Members,
    pub key: Key,
    /// `None` until enrolment has succeeded. The key is saved before that, so that enrolment can be repeated.
    pub certificate: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct File {
    format: u16,
    role: Role,
    name: String,
    coordinators: Vec<String>,
    revision: u64,
    authorities: Vec<String>,
    key: String,
    certificate: Option<String>,
}

impl Credentials {
    pub fn unenrolled(role: Role, name: String, members: Members) -> Result<Self> {
        role.check_name(&name).map_err(anyhow::Error::msg)?;
        Ok(Self { role, name, members, key: Key::generate()?, certificate: None })
    }

    /// Named `user@host-xxxx`, so that one person can log in more than once.
    pub fn for_operator(role: Role, user: &str, members: Members) -> Result<Self> {
        let plain = |text: &str| {
            text.chars()
                .filter(|letter| letter.is_ascii_alphanumeric() || "._-".contains(*letter))
                .take(50)
                .collect::<String>()
        };
        let (user, host) = (plain(user), plain(&rustix::system::uname().nodename().to_string_lossy()));
        Self::unenrolled(role, format!("{user}@{host}-{:04x}", fastrand::u16(..)), members)
    }

    /// `None` if there is no such file.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        let parse = |bytes: Vec<u8>| Self::parse(&bytes).with_context(|| format!("cannot read {}", path.display()));
        files::read_if_present(path, files::read_small)?.map(parse).transpose()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).context("it is not UTF-8 text")?;
        // Only the message and the line: the error's own display would quote the file, key and all.
        let file: File = toml::from_str(text).or_else(|error| {
            let line =
                error.span().and_then(|span| text.get(..span.start)).map_or(0, |seen| seen.matches('\n').count());
            bail!("line {}: {}", line + 1, error.message())
        })?;
        ensure!(file.format == FORMAT, FormatError::Version { found: file.format, known: FORMAT });
        ensure!(!file.coordinators.is_empty(), "it names no coordinator");
        let decode = |field: &str, text: &str| STANDARD.decode(text).with_context(|| format!("'{field}' is damaged"));
        let fingerprint =
            |text: &String| decode("authorities", text)?.try_into().ok().context("'authorities' is damaged");
        let authorities = file.authorities.iter().map(fingerprint).collect::<Result<_>>()?;
        Ok(Self {
            role: file.role,
            name: file.name,
            members: Members { revision: file.revision, addresses: file.coordinators, authorities },
            key: Key(decode("key", &file.key)?),
            certificate: file.certificate.map(|text| decode("certificate", &text)).transpose()?,
        })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let file = File {
            format: FORMAT,
            role: self.role,
            name: self.name.clone(),
            coordinators: self.members.addresses.clone(),
            revision: self.members.revision,
            authorities: self.members.authorities.iter().map(|fingerprint| STANDARD.encode(fingerprint)).collect(),
            key: STANDARD.encode(&self.key.0),
            certificate: self.certificate.as_ref().map(|der| STANDARD.encode(der)),
        };
        let text = format!("# Holds a private key. ubdiag keeps this file up to date.\n{}", toml::to_string(&file)?);
        files::replace(path, text.as_bytes())
    }

    /// Takes in what a coordinator has said. True if there is something new to save.
    pub fn update(&mut self, members: &Members, certificate: Option<&[u8]>) -> bool {
        let is_newer = members.revision > self.members.revision && !members.addresses.is_empty();
        if is_newer {
            self.members = members.clone();
        }
        if let Some(certificate) = certificate {
            self.certificate = Some(certificate.to_vec());
        }
        is_newer || certificate.is_some()
    }

    pub fn accept(&mut self, welcome: &Welcome) -> bool {
        self.update(&welcome.members, welcome.certificate.as_ref().map(|der| der.as_slice()))
    }

    pub fn is_of_cluster(&self, members: &Members) -> bool {
        members.authorities.iter().any(|authority| self.members.authorities.contains(authority))
    }
}
