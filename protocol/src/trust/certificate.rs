//! Ed25519 keys, and the certificates that give them a name and a role.

use std::time::Duration;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PKCS_ED25519, PublicKeyData, SanType,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, UnixTime};
use serde::{Deserialize, Serialize};

use super::Role;

/// The DNS name in the certificates of coordinators, and of nobody else.
pub const SERVER_NAME: &str = "coordinator.ubdiag.invalid";
const DAY: u64 = 86_400;
/// Of a certificate, in seconds.
pub const LIFETIME: u64 = 7 * DAY;

/// A private key, in PKCS #8.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(pub(super) Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(pub [u8; 32]);

impl Key {
    pub fn generate() -> Result<Self> {
        Ok(Self(KeyPair::generate_for(&PKCS_ED25519)?.serialize_der()))
    }

    pub fn public(&self) -> Result<PublicKey> {
        Ok(PublicKey(self.pair()?.public_key_raw().try_into()?))
    }

    pub fn der(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.0.clone()).into()
    }

    /// Names nobody. It lets the handshake prove that an enrolling client holds this key.
    pub fn self_signed(&self) -> Result<Vec<u8>> {
        Ok(CertificateParams::default().self_signed(&self.pair()?)?.der().to_vec())
    }

    fn pair(&self) -> Result<KeyPair> {
        KeyPair::from_pkcs8_der_and_sign_algo(&self.0.as_slice().into(), &PKCS_ED25519)
            .context("the private key is damaged")
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &PKCS_ED25519
    }
}

/// Identifies a CA by its key, so it does not depend on how a release encodes the certificate.
pub fn fingerprint(certificate: &[u8]) -> Option<super::Digest> {
    let der = CertificateDer::from(certificate);
    webpki::anchor_from_trusted_cert(&der).ok().map(|anchor| super::digest(&anchor.subject_public_key_info))
}

/// One coordinator's CA.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: Vec<u8>,
}

impl Authority {
    pub fn new(key: &Key) -> Result<Self> {
        let name: String = key.public()?.0[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, format!("ubdiag CA {name}"));
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let pair = key.pair()?;
        Ok(Self { certificate: parameters.self_signed(&pair)?.der().to_vec(), issuer: Issuer::new(parameters, pair) })
    }

    pub fn certificate(&self) -> &[u8] {
        &self.certificate
    }

    /// Valid from a day before `now`, which allows for wrong clocks, until 7 days after it.
    pub fn issue(&self, key: &PublicKey, role: Role, name: &str, now: u64) -> Result<Vec<u8>> {
        self.sign(key, role, name, now, false)
    }

    /// Only for the CA's own holder, so that retiring the CA ends all of its power to pass for a coordinator.
    pub fn issue_to_serve(&self, key: &PublicKey, name: &str, now: u64) -> Result<Vec<u8>> {
        self.sign(key, Role::Coordinator, name, now, true)
    }

    fn sign(&self, key: &PublicKey, role: Role, name: &str, now: u64, may_serve: bool) -> Result<Vec<u8>> {
        let time = |second| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(second);
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, format!("ubdiag {role}"));
        parameters.subject_alt_names = vec![SanType::URI(format!("ubdiag:{role}/{name}").try_into()?)];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if may_serve {
            parameters.subject_alt_names.push(SanType::DnsName(SERVER_NAME.try_into()?));
            parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        // The serial number says when it was issued, which webpki would not otherwise tell.
        parameters.serial_number = Some([&[1], &now.to_be_bytes()[..], &key.0[..8]].concat().into());
        (parameters.not_before, parameters.not_after) = (time(now.saturating_sub(DAY)), time(now + LIFETIME));
        Ok(parameters.signed_by(key, &self.issuer)?.der().to_vec())
    }
}

/// What a peer's certificate claims. Nothing in it is to be believed until [`is_signed_by`](Self::is_signed_by).
#[derive(Clone, Debug)]
pub struct Leaf {
    der: CertificateDer<'static>,
    pub key: PublicKey,
    pub identity: Option<(Role, String)>,
    pub issued: u64,
}

impl Leaf {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let der = CertificateDer::from(der.to_vec());
        let parsed = webpki::EndEntityCert::try_from(&der).ok()?;
        let key_info = parsed.subject_public_key_info();
        let key = Some(PublicKey(*key_info.last_chunk()?)).filter(|key| key.subject_public_key_info() == *key_info)?;
        let claim = parsed.valid_uri_names().find_map(|uri| uri.strip_prefix("ubdiag:")?.split_once('/'));
        let identity = claim.and_then(|(role, name)| Some((role.parse().ok()?, name.to_owned())));
        let issued =
            parsed.serial().get(1..).and_then(<[u8]>::first_chunk).map_or(0, |&bytes| u64::from_be_bytes(bytes));
        Some(Self { der, key, identity, issued })
    }

    /// Whether `authority` signed it, however long ago: an expired certificate is good for one thing, its renewal.
    pub fn is_signed_by(&self, authority: &[u8]) -> bool {
        let authority = CertificateDer::from(authority);
        let verify = || {
            let anchors = [webpki::anchor_from_trusted_cert(&authority)?];
            let then = UnixTime::since_unix_epoch(Duration::from_secs(self.issued));
            let usage = webpki::KeyUsage::client_auth();
            let leaf = webpki::EndEntityCert::try_from(&self.der)?;
            leaf.verify_for_usage(&[webpki::ring::ED25519], &anchors, &[], then, usage, None, None).map(drop)
        };
        verify().is_ok()
    }

    pub fn expires_at(&self) -> u64 {
        self.issued.saturating_add(LIFETIME)
    }

    pub fn is_due_for_renewal(&self, now: u64) -> bool {
        now.abs_diff(self.issued) > LIFETIME / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_names_its_holder_and_only_its_own_authority_vouches_for_it() {
        let [ca_key, other_key, key] = [(); 3].map(|()| Key::generate().unwrap());
        let (authority, other) = (Authority::new(&ca_key).unwrap(), Authority::new(&other_key).unwrap());
        let leaf =
            Leaf::parse(&authority.issue(&key.public().unwrap(), Role::Agent, "n1", 1_000_000_000).unwrap()).unwrap();
        assert_eq!((leaf.key, &leaf.identity), (key.public().unwrap(), &Some((Role::Agent, "n1".into()))));
        assert!(leaf.is_signed_by(authority.certificate()) && !leaf.is_signed_by(other.certificate()));
        assert!(!leaf.is_due_for_renewal(1_000_000_000 + 3 * DAY) && leaf.is_due_for_renewal(1_000_000_000 + 4 * DAY));
        assert_eq!(Leaf::parse(&key.self_signed().unwrap()).unwrap().identity, None);
    }
}
