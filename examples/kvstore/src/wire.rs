//! Messages over TCP: a kind, a request id, a key, and a body with its length.

use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result};

pub const LARGEST_BODY: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Register,
    Locate,
    Put,
    Get,
    /// A one-sided read.
    Fetch,
    Done,
    Failed,
}

pub struct Message {
    pub kind: Kind,
    pub request: u64,
    pub key: u64,
    pub body: Vec<u8>,
}

pub struct Link(BufReader<TcpStream>);

impl Link {
    pub fn connect(address: &str) -> Result<Self> {
        TcpStream::connect(address).and_then(Self::new).with_context(|| format!("cannot connect to {address}"))
    }

    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self(BufReader::new(stream)))
    }

    /// The message carries the id of the request that this thread is working on.
    pub fn send(&mut self, kind: Kind, key: u64, body: &[u8]) -> io::Result<()> {
        let request = ubdiag::request::current();
        self.0.get_mut().write_all(
            &[&[kind as u8][..], &request.to_le_bytes(), &key.to_le_bytes(), &(body.len() as u32).to_le_bytes(), body]
                .concat(),
        )
    }

    pub fn receive(&mut self) -> io::Result<Message> {
        let ([kind], request, key, length) = (
            self.read()?,
            u64::from_le_bytes(self.read()?),
            u64::from_le_bytes(self.read()?),
            u32::from_le_bytes(self.read()?) as usize,
        );
        let kinds = [Kind::Register, Kind::Locate, Kind::Put, Kind::Get, Kind::Fetch, Kind::Done, Kind::Failed];
        let &kind =
            kinds.get(usize::from(kind)).filter(|_| length <= LARGEST_BODY).ok_or(io::ErrorKind::InvalidData)?;
        let mut body = vec![0; length];
        self.0.read_exact(&mut body).map(|()| Message { kind, request, key, body })
    }

    /// `None` if the other side answered that it failed.
    pub fn call(&mut self, kind: Kind, key: u64, body: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.send(kind, key, body)?;
        self.receive().map(|answer| (answer.kind == Kind::Done).then_some(answer.body))
    }

    fn read<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }
}

pub fn listen(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

/// Prints the address, and gives each connection a thread that hands its messages to `handle`.
pub fn serve(listener: &TcpListener, handle: impl Fn(Message, &mut Link) -> io::Result<()> + Sync) -> Result<()> {
    println!("{}", listener.local_addr()?);
    std::thread::scope(|scope| {
        loop {
            let (accepted, handle) = (listener.accept().and_then(|(stream, _)| Link::new(stream)), &handle);
            let Ok(mut link) = accepted.inspect_err(|error| eprintln!("cannot accept a connection: {error}")) else {
                std::thread::sleep(std::time::Duration::from_secs(1));
                continue;
            };
            scope.spawn(move || -> io::Result<()> {
                loop {
                    let message = link.receive()?;
                    let _request = ubdiag::request::Scope::enter(message.request);
                    handle(message, &mut link)?;
                }
            });
        }
    })
}
