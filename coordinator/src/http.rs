//! Serving HTTP to clients that may stall: each connection has one request and a deadline, and their number is bounded.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{AbortHandle, abortable};
use futures_util::stream::FuturesUnordered;
use http_body_util::Full;
use hyper::body::Bytes;
pub use hyper::http::request::Parts as Request;
pub use hyper::{HeaderMap, Method, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

/// A further one pushes out the oldest, so that stalled clients cannot lock the others out.
const MOST_CONNECTIONS: usize = 32;
const LONGEST_HEAD: usize = 16 << 10;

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
    deadline: Duration,
    answer: impl Fn(Request) -> F,
) -> Infallible {
    let (mut open, mut by_age, answer) = (FuturesUnordered::new(), VecDeque::<AbortHandle>::new(), &answer);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = open.next() => continue,
        };
        let Ok((stream, _)) = accepted else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let service = hyper::service::service_fn(move |request: hyper::Request<_>| {
            futures_util::FutureExt::map(answer(request.into_parts().0), Ok::<_, Infallible>)
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(LONGEST_HEAD)
            .serve_connection(TokioIo::new(stream), service);
        let (connection, handle) = abortable(tokio::time::timeout(deadline, connection));
        by_age.retain(|handle| !handle.is_aborted());
        by_age.pop_front_if(|_| open.len() >= MOST_CONNECTIONS).inspect(AbortHandle::abort);
        by_age.push_back(handle.clone());
        open.push(futures_util::FutureExt::map(connection, move |_| handle.abort()));
    }
}
