//! A UDP relay that delays each direction by its own amount.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UdpSocket;

use crate::Host;

/// It relays until it is dropped.
pub struct Relay {
    _runtime: tokio::runtime::Runtime,
}

impl Relay {
    /// Listens on `host`. `delays` are towards `target`, and back.
    pub fn new(host: &Host, listen: &str, target: &str, delays: [Duration; 2]) -> Self {
        let target: SocketAddr = target.parse().unwrap();
        host.on_its_network(|| {
            // Its thread inherits the network.
            let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
            let front = Arc::new(runtime.block_on(UdpSocket::bind(listen)).unwrap());
            runtime.spawn(forward(front, target, delays));
            Self { _runtime: runtime }
        })
    }
}

async fn forward(front: Arc<UdpSocket>, target: SocketAddr, [out, back]: [Duration; 2]) {
    let (mut behind, mut buffer) = (HashMap::new(), vec![0; 1 << 16]);
    while let Ok((length, client)) = front.recv_from(&mut buffer).await {
        if let std::collections::hash_map::Entry::Vacant(new) = behind.entry(client) {
            let (socket, front) =
                (new.insert(Arc::new(UdpSocket::bind("0.0.0.0:0").await.unwrap())).clone(), front.clone());
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(length) = socket.recv(&mut buffer).await {
                    send_after(back, front.clone(), buffer[..length].to_vec(), client);
                }
            });
        }
        send_after(out, behind[&client].clone(), buffer[..length].to_vec(), target);
    }
}

fn send_after(delay: Duration, socket: Arc<UdpSocket>, packet: Vec<u8>, to: SocketAddr) {
    tokio::spawn(async move {
        tokio::time::sleep(delay).await;
        socket.send_to(&packet, to).await
    });
}
