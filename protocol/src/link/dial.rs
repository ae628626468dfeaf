//! Connecting to coordinators.

use std::net::SocketAddr;
use std::time::Duration;

use quinn::{Connection, Endpoint, SendStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::endpoint::{client_config, local_address_for, resolve};
use super::{FrameReader, LinkError, frames};
use crate::clock::{Estimate, Estimator, monotonic_ns};
use crate::codec::Limit;
use crate::message::{Hello, Welcome};
use crate::trust::{Credentials, SERVER_NAME, Token};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// Enrolment waits for Raft.
const WELCOME_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one coordinator has to itself before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(150);

/// A connection that has been welcomed.
pub struct Session {
    pub address: String,
    pub connection: Connection,
    pub welcome: Welcome,
    /// Cluster time, as far as the greeting tells it.
    pub time: Estimate,
    pub outgoing: SendStream,
    pub incoming: FrameReader,
}

/// Sockets for IPv4 and IPv6, made when first needed. Each has megabytes of buffers, so connections share them.
#[derive(Default)]
pub struct Sockets([tokio::sync::OnceCell<Endpoint>; 2]);

/// On a socket of its own.
pub async fn dial(address: &str, credentials: &Credentials, hello: &Hello) -> Result<Session, LinkError> {
    dial_from(&Sockets::default(), address, credentials, hello).await
}

pub async fn dial_from(
    sockets: &Sockets,
    address: &str,
    credentials: &Credentials,
    hello: &Hello,
) -> Result<Session, LinkError> {
    let remotes =
        resolve(address).await.map_err(|error| LinkError::other(format!("cannot resolve the name: {error}")))?;
    let mut failure = LinkError::NoAnswer;
    for remote in remotes {
        match connect(sockets, remote, credentials).await {
            Ok(connection) => {
                let greeted = timeout(WELCOME_TIMEOUT, greet(address, connection, hello)).await;
                return greeted.map_err(|_| LinkError::TimedOut)?;
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// The first of `addresses` that answers. Earlier ones are preferred, but a dead one costs only its head start.
pub async fn dial_any(addresses: &[String], credentials: &Credentials, hello: &Hello) -> Result<Session, LinkError> {
    let (mut attempts, mut waiting, mut failures) = (JoinSet::new(), addresses.iter(), Vec::new());
    loop {
        if let Some(address) = waiting.next().cloned() {
            let (credentials, hello) = (credentials.clone(), hello.clone());
            attempts.spawn(async move { dial(&address, &credentials, &hello).await.map_err(|error| (address, error)) });
        }
        match timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok(session)))) => return Ok(session),
            Ok(Some(Ok(Err(failure)))) => failures.push(failure),
            Ok(Some(Err(panic))) => return Err(LinkError::other(panic)),
            Ok(None) => return Err(LinkError::Each(failures)),
            Err(_head_start_is_over) => {}
        }
    }
}

/// Gets `credentials` a certificate. It can be repeated, since the same name and key are always welcome again.
pub async fn enrol(token: &Token, credentials: &mut Credentials) -> Result<Estimate, LinkError> {
    credentials.update(&token.members, None);
    let hello = Hello::Enrol { secret: token.secret.clone(), role: credentials.role, name: credentials.name.clone() };
    let session = dial_any(&credentials.members.addresses, credentials, &hello).await?;
    credentials.accept(&session.welcome);
    hang_up(&session).await;
    Ok(session.time)
}

/// Closes the connection and lets that be sent, without waiting to hear that it arrived.
pub async fn hang_up(session: &Session) {
    session.connection.close(0_u32.into(), b"");
    tokio::task::yield_now().await;
}

/// Tries until it is refused, since coordinators may come up after those who join them.
pub async fn enrol_patiently(token: &Token, credentials: &mut Credentials) -> anyhow::Result<Estimate> {
    let (mut failures, mut last_message) = (0, String::new());
    loop {
        match enrol(token, credentials).await {
            Ok(time) => return Ok(time),
            Err(error) if error.is_final() => return Err(anyhow::Error::new(error).context("cannot join the cluster")),
            Err(error) if error.to_string() != last_message => {
                last_message = error.to_string();
                tracing::warn!("cannot join the cluster yet: {last_message}");
            }
            Err(_) => {}
        }
        failures += 1;
        tokio::time::sleep(retry_delay(failures, false)).await;
    }
}

/// Random, so that the nodes of a restarted coordinator do not all come at once.
pub fn retry_delay(failures: u32, was_refused: bool) -> Duration {
    // A refusal may come from a coordinator that has not yet heard of our enrolment.
    let longest_ms = (250 << failures.min(7)).min(if was_refused { 30_000 } else { 2000 });
    Duration::from_millis(fastrand::u64(longest_ms / 4..longest_ms))
}

async fn connect(sockets: &Sockets, remote: SocketAddr, credentials: &Credentials) -> Result<Connection, LinkError> {
    let open = async || Endpoint::client(local_address_for(remote));
    let endpoint = sockets.0[usize::from(remote.is_ipv6())].get_or_try_init(open).await.map_err(LinkError::other)?;
    let config = client_config(credentials).map_err(LinkError::other)?;
    let mut connecting = endpoint.connect_with(config, remote, SERVER_NAME).map_err(LinkError::other)?;
    let quickly = Duration::from_millis(100);
    if let Ok(connected) = timeout(quickly, &mut connecting).await {
        return Ok(connected?);
    }
    tokio::select! {
        connected = timeout(HANDSHAKE_TIMEOUT, &mut connecting) => match connected {
            Ok(connected) => Ok(connected?),
            Err(_) => Err(diagnose(remote).await),
        },
        Err(LinkError::NotListening) = probe(remote, SMALL_PROBE) => Err(LinkError::NotListening),
    }
}

async fn greet(address: &str, connection: Connection, hello: &Hello) -> Result<Session, LinkError> {
    let (mut outgoing, incoming) = connection.open_bi().await?;
    let sent_ns = monotonic_ns();
    frames::send(&mut outgoing, hello).await?;
    let mut incoming = FrameReader::new(incoming);
    let welcome: Welcome = incoming.next(Limit::Report).await?;
    let time = Estimator::default().observe(sent_ns, welcome.time, monotonic_ns());
    Ok(Session { address: address.to_owned(), connection, welcome, time, outgoing, incoming })
}

const SMALL_PROBE: usize = 64;
const FULL_PROBE: usize = 1200;

/// Tells apart the causes of a handshake that got no answer.
async fn diagnose(remote: SocketAddr) -> LinkError {
    match tokio::join!(probe(remote, SMALL_PROBE), probe(remote, FULL_PROBE)) {
        (Ok(()), Ok(())) => LinkError::TimedOut,
        (Ok(()), Err(_)) => LinkError::SmallMtu,
        (Err(error), _) => error,
    }
}

/// Sends a packet of no connection, which a coordinator answers with a stateless reset (RFC 9000, section 10.3).
async fn probe(remote: SocketAddr, length: usize) -> Result<(), LinkError> {
    const SHORT_HEADER: u8 = 0x40;
    let mut packet = vec![SHORT_HEADER; length];
    let exchange = async {
        let socket = tokio::net::UdpSocket::bind(local_address_for(remote)).await?;
        socket.connect(remote).await?;
        if remote.is_ipv4() {
            rustix::net::sockopt::set_ip_mtu_discover(&socket, rustix::net::sockopt::Ipv4PathMtuDiscovery::DO)?;
        } else {
            rustix::net::sockopt::set_ipv6_mtu_discover(&socket, rustix::net::sockopt::Ipv6PathMtuDiscovery::DO)?;
        }
        // Several, so that chance loss does not pass for a cause.
        for _ in 0..3 {
            socket.send(&packet).await?;
        }
        socket.recv(&mut packet).await
    };
    match timeout(Duration::from_millis(500), exchange).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionRefused => Err(LinkError::NotListening),
        _ => Err(LinkError::NoAnswer),
    }
}
