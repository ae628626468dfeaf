//! What the kernel knows of this host's TCP connections, by remote address. It is read only when asked for.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::{Result, bail};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_SOCK_DIAG};
use ubdiag_protocol::report::TcpPath;

/// Of each address family. The rest are not read, which bounds the cost to the node.
const MOST_CONNECTIONS: usize = 20_000;

pub fn paths() -> Result<Vec<(IpAddr, TcpPath)>> {
    let mut paths = HashMap::<_, TcpPath>::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let (extensions, states) = (ExtensionFlags::INFO, StateFlags::ESTABLISHED);
        for connection in dump(InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id })? {
            let remote = connection.header.socket_id.destination_address.to_canonical();
            connection.nlas.iter().filter_map(path_of).for_each(|path| paths.entry(remote).or_default().merge(&path));
        }
    }
    Ok(paths.into_iter().collect())
}

/// `struct tcp_info` grows with the kernel, and these fields have had their places since Linux 4.6.
fn path_of(attribute: &Nla) -> Option<TcpPath> {
    let Nla::TcpInfo(info) = attribute else { return None };
    let field = |offset: usize| Some(u64::from(u32::from_ne_bytes(*info.get(offset..)?.first_chunk()?)));
    let (round_trip_us, resent, segments) = (field(68)?, field(100)?, field(156)?);
    Some(TcpPath { connections: 1, round_trips_ns: round_trip_us * 1000, segments, resent })
}

fn dump(request: InetRequest) -> Result<Vec<InetResponse>> {
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let (socket, mut bytes, mut connections) =
        (Socket::new(NETLINK_SOCK_DIAG)?, vec![0; message.buffer_len()], Vec::new());
    message.serialize(&mut bytes);
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
    while connections.len() < MOST_CONNECTIONS {
        let datagram = socket.recv_from_full()?.0;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkMessage::<SockDiagMessage>::deserialize(rest)?;
            rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(connection)) => {
                    connections.push(*connection)
                }
                NetlinkPayload::Error(error) => bail!("the kernel does not list its TCP connections: {error}"),
                _ => return Ok(connections),
            }
        }
    }
    Ok(connections)
}

#[test]
fn a_connection_has_its_segments_and_round_trip() {
    use std::io::{Read, Write};
    let listener = std::net::TcpListener::bind("127.77.1.2:0").unwrap();
    let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut server = listener.accept().unwrap().0;
    client.set_nodelay(true).unwrap();
    (0..7).for_each(|_| client.write_all(b"x").and_then(|()| server.read_exact(&mut [0])).unwrap());
    let (_, path) = paths().unwrap().into_iter().find(|(remote, _)| remote.to_string() == "127.77.1.2").unwrap();
    assert_eq!((path.connections, path.segments - path.resent), (1, 7));
    assert!(path.round_trips_ns > 0);
}
