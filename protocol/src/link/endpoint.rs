//! Sockets, addresses and QUIC's settings.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Endpoint, EndpointConfig, ServerConfig, TransportConfig, VarInt};
use rustix::net::sockopt;

use super::tls;
use crate::trust::{Credentials, Key};

const DEFAULT_PORT: u16 = 7420;
/// Agents speak every second, so this much silence means that the other end is gone.
const IDLE_TIMEOUT_MS: u32 = 5000;
const KEEP_ALIVE: Duration = Duration::from_millis(1500);
/// Holds the burst of a second while the coordinator is not running.
const SERVER_BUFFER: usize = 32 << 20;

/// Takes `HOST`, `HOST:PORT`, an IPv6 address, or `[IPv6]:PORT`.
pub fn with_default_port(address: &str) -> String {
    match address.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        Ok(ip) => SocketAddr::new(ip.into(), DEFAULT_PORT).to_string(),
        Err(_) if address.contains(':') => address.to_owned(),
        Err(_) => format!("{address}:{DEFAULT_PORT}"),
    }
}

pub async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    let mut found: Vec<_> = tokio::net::lookup_host(with_default_port(address)).await?.collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    Ok(found)
}

pub fn server_config(key: &Key, certificate: Vec<u8>, authority: Vec<u8>) -> Result<ServerConfig> {
    let tls = QuicServerConfig::try_from(tls::server(key, certificate, authority)?)?;
    let mut config = ServerConfig::with_crypto(Arc::new(tls));
    config.transport_config(Arc::new(transport())).max_incoming(8192);
    Ok(config)
}

/// `reset_secret` must be the same after a restart. Clients of the old process then learn at once that it is gone.
pub fn listen(socket: UdpSocket, config: ServerConfig, reset_secret: &[u8]) -> Result<Endpoint> {
    // Only root may go past `net.core.rmem_max`.
    let _ = sockopt::set_socket_recv_buffer_size_force(&socket, SERVER_BUFFER)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, SERVER_BUFFER));
    let reset_key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, reset_secret);
    let mut endpoint_config = EndpointConfig::new(Arc::new(reset_key));
    // Any stray packet is then answered with a reset, which is smaller than it. Clients' MTU probes rely on that.
    endpoint_config.cid_generator(|| Box::new(quinn_proto::RandomConnectionIdGenerator::new(8)));
    endpoint_config.min_reset_interval(Duration::ZERO);
    Endpoint::new(endpoint_config, Some(config), socket, Arc::new(quinn::TokioRuntime)).context("cannot start QUIC")
}

pub(super) fn client_config(credentials: &Credentials) -> Result<ClientConfig> {
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls::client(credentials)?)?));
    let mut transport = transport();
    transport.keep_alive_interval(Some(KEEP_ALIVE));
    config.transport_config(Arc::new(transport));
    Ok(config)
}

pub(super) fn local_address_for(remote: SocketAddr) -> SocketAddr {
    SocketAddr::new(if remote.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) }, 0)
}

fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT_MS).into()))
        // One data centre, as a rule. The default would take a second to resend a lost handshake.
        .initial_rtt(Duration::from_millis(50))
        .max_concurrent_bidi_streams(32_u32.into())
        .max_concurrent_uni_streams(1_u32.into())
        .datagram_receive_buffer_size(Some(4096))
        .datagram_send_buffer_size(4096)
        .stream_receive_window((256_u32 << 10).into())
        .receive_window((1_u32 << 20).into())
        .send_window(1 << 20);
    transport
}
