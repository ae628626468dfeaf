//! A client that speaks the protocol by hand, to say what a real agent would not.

use std::sync::Arc;

use ubdiag_protocol::batch::{Batch, NameSet, Part, Row};
use ubdiag_protocol::codec::Limit;
use ubdiag_protocol::link::{self, LinkError, Session};
use ubdiag_protocol::message::{Downstream, Hello, Upstream};
use ubdiag_protocol::summary::Stats;
use ubdiag_protocol::trust::{Credentials, Role, Token};

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

pub async fn enrolled(token: &str, name: &str) -> Credentials {
    let token: Token = token.parse().unwrap();
    let mut credentials = Credentials::unenrolled(Role::Agent, name.into(), token.members.clone()).unwrap();
    link::enrol_patiently(&token, &mut credentials).await.unwrap();
    credentials
}

pub async fn connect(address: &str, credentials: &Credentials, name: &str) -> Result<Session, LinkError> {
    link::dial(
        address,
        credentials,
        &Hello::Agent { name: name.into(), labels: Default::default(), version: "raw".into(), aliases: Vec::new() },
    )
    .await
}

/// One call of 1 µs for each of `points`.
pub fn messages(sequence: u64, second: u64, points: Vec<String>) -> [Upstream; 2] {
    let rows = (0..points.len()).map(|place| Row::new(place, &Stats::of([1000]))).collect();
    let names = NameSet {
        program: "raw".into(),
        points: points.into_iter().map(|point| ["Raw".into(), point, String::new()]).collect(),
    };
    let parts = vec![Part { names: names.id(), pid: 1, rows }];
    [
        Upstream::Names(Arc::new(names)),
        Upstream::Batch(Batch { incarnation: 1, sequence, second, seconds: 1, parts, ..Batch::default() }),
    ]
}

/// Returns once the coordinator has taken all the messages.
pub async fn send(session: &mut Session, messages: impl IntoIterator<Item = Upstream>) -> Result<(), LinkError> {
    for message in messages.into_iter().chain([Upstream::Ping { sent_ns: 0, clock: None }]) {
        link::send(&mut session.outgoing, &message).await?;
    }
    while !matches!(session.incoming.next(Limit::Request).await?, Downstream::Pong { .. }) {}
    Ok(())
}

pub fn second_of(session: &Session) -> u64 {
    session.welcome.time.cluster_ns / 1_000_000_000
}
