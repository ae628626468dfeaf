//! TLS for both ends. There is no mode without it.

use std::sync::Arc;

use anyhow::Result;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use crate::trust::{Credentials, Digest, Key, Leaf, fingerprint};

pub(super) const FOREIGN: &str =
    "the coordinator's certificate is from a foreign CA: it belongs to another cluster than this token or identity";
const ALPN: &[u8] = b"ubdiag";

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        kx_groups: vec![rustls::crypto::ring::kx_group::X25519],
        ..rustls::crypto::ring::default_provider()
    })
}

pub(super) fn client(credentials: &Credentials) -> Result<rustls::ClientConfig> {
    let certificate = credentials.certificate.clone().map_or_else(|| credentials.key.self_signed(), Ok)?;
    let mut config = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedAuthorities(credentials.members.authorities.clone())))
        .with_client_auth_cert(vec![certificate.into()], credentials.key.der())?;
    config.alpn_protocols = vec![ALPN.into()];
    Ok(config)
}

pub(super) fn server(key: &Key, certificate: Vec<u8>, authority: Vec<u8>) -> Result<rustls::ServerConfig> {
    let mut config = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(ProofOfKey))
        .with_single_cert(vec![certificate.into(), authority.into()], key.der())?;
    config.alpn_protocols = vec![ALPN.into()];
    // Every connection proves its key anew.
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// The certificate whose key the peer has proved that it holds.
pub fn peer_leaf(connection: &quinn::Connection) -> Option<Leaf> {
    Leaf::parse(connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?.first()?)
}

/// The handshake's signature is checked in the same way at both ends.
macro_rules! verify_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            rustls::crypto::verify_tls13_signature(
                message,
                certificate,
                signature,
                &provider().signature_verification_algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

/// Trusts a coordinator that shows, beside its certificate, a CA with a known fingerprint that signed it.
#[derive(Debug)]
struct PinnedAuthorities(Vec<Digest>);

impl ServerCertVerifier for PinnedAuthorities {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let is_pinned = |der: &&CertificateDer| fingerprint(der).is_some_and(|found| self.0.contains(&found));
        let mut roots = RootCertStore::empty();
        roots.add(chain.iter().find(is_pinned).ok_or(Error::General(FOREIGN.into()))?.clone())?;
        let (leaf, algorithms) = (ParsedCertificate::try_from(leaf)?, provider().signature_verification_algorithms.all);
        rustls::client::verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &[], now, algorithms)
            .map_err(explain)?;
        rustls::client::verify_server_name(&leaf, name)?;
        Ok(ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

fn explain(error: Error) -> Error {
    use CertificateError::{ExpiredContext, NotValidYetContext};
    match error {
        Error::InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. }) => {
            Error::General("this host's clock and the coordinator's differ by more than a day".into())
        }
        other => other,
    }
}

/// Demands a certificate and proof of its key. Whether that key is anybody's is for the coordinator to decide right
/// after the handshake, against control state, where it can tell the client why not.
#[derive(Debug)]
struct ProofOfKey;

impl ClientCertVerifier for ProofOfKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_handshake_signatures!();
}
