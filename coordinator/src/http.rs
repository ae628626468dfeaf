//! Serving HTTP to clients that may stall: each connection has one request and a deadline, and their number is bounded.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{AbortHandle, abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http_body_util::Full;
use hyper::body::Bytes;
pub use hyper::http::request::Parts as Request;
pub use hyper::{HeaderMap, Method, StatusCode, header};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;

const LONGEST_HEAD: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Limits {
    /// A further one pushes out the oldest that has not asked yet, or else the oldest that has not taken its answer. So
    /// stalled clients lock nobody out.
    pub connections: usize,
    pub deadline: Duration,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Asking,
    Receiving,
    Waiting,
}

pub type Response = hyper::Response<Full<Bytes>>;

pub fn response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}

pub fn plain(status: StatusCode, line: &str) -> Response {
    response(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

/// Empty if there is none.
pub fn header_of<'a>(request: &'a Request, name: &str) -> &'a str {
    request.headers.get(name).map_or("", |value| value.to_str().unwrap_or("?"))
}

/// All connections run in the caller's task, so `answer` must not block.
pub async fn serve<F: Future<Output = Response>>(
    listener: TcpListener,
    Limits { connections, deadline }: Limits,
    answer: impl Fn(Request) -> F,
) -> Infallible {
    let (mut open, mut by_age, answer) =
        (FuturesUnordered::new(), Vec::<(AbortHandle, Arc<Mutex<Phase>>)>::new(), &answer);
    loop {
        let accepted = tokio::select! {
            // A request that has arrived is read before another connection can push it out.
            biased;
            Some(_) = open.next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        by_age.retain(|(handle, _)| !handle.is_aborted());
        if by_age.len() >= connections {
            let phases = by_age.iter().map(|(_, phase)| *phase.lock()).zip(0..);
            let Some((_, stalled)) = phases.filter(|(phase, _)| *phase != Phase::Waiting).min() else { continue };
            by_age.remove(stalled).0.abort();
        }
        let phase = Arc::<Mutex<Phase>>::default();
        let shared = phase.clone();
        let service = hyper::service::service_fn(move |request: hyper::Request<_>| {
            let (phase, answering) = (shared.clone(), answer(request.into_parts().0));
            *phase.lock() = Phase::Waiting;
            answering.inspect(move |_| *phase.lock() = Phase::Receiving).map(Ok::<_, Infallible>)
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(LONGEST_HEAD)
            .serve_connection(TokioIo::new(stream), service);
        let (connection, handle) = abortable(tokio::time::timeout(deadline, connection));
        by_age.push((handle.clone(), phase));
        open.push(connection.map(move |_| handle.abort()));
    }
}
