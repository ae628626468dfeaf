//! The web page: served on loopback by `cluster ui`, or written with its data by `cluster report`.

mod access;
mod page;
mod questions;
mod report;

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
pub use report::write_report;
use ubdiag_coordinator::http::{self, Method, Request, Response, StatusCode, header::HeaderValue};
use ubdiag_protocol::link::LinkError;
use ubdiag_protocol::trust::Secret;

use self::questions::Question;
use crate::args::OperatorFile;
use crate::cluster::client::Client;
use crate::{render, stop};

/// The time is enough for the longest profile, and the naming of its stacks.
const LIMITS: http::Limits = http::Limits { connections: 32, deadline: Duration::from_secs(240) };
const HEADERS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("cross-origin-resource-policy", "same-origin"),
];

pub async fn serve(operator: &OperatorFile, port: u16, duration: Option<Duration>) -> Result<()> {
    Client::open(operator)?;
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on 127.0.0.1:{port}"))?;
    let (secret, stop) =
        (BASE64_URL_SAFE_NO_PAD.encode(&Secret::random().digest()[..18]), stop::on_signal_or_after(duration)?);
    // No browser is started, since its command line would show the secret to every user.
    render::say(&format!("http://{}/{secret}/", listener.local_addr()?))?;
    render::warn("open that address in a browser. Whoever has it acts as you, until Ctrl-C ends this");
    let answer = async |request| {
        let mut response = answer(&request, &secret, operator).await;
        HEADERS
            .iter()
            .for_each(|(name, value)| drop(response.headers_mut().insert(*name, HeaderValue::from_static(value))));
        response
    };
    tokio::select! {
        never = http::serve(listener, LIMITS, answer) => match never {},
        () = stop => Ok(()),
    }
}

async fn answer(request: &Request, secret: &str, operator: &OperatorFile) -> Response {
    let question = match access::admit(request, secret) {
        None => return http::plain(StatusCode::FORBIDDEN, "use the address that 'ubdiag cluster ui' has printed"),
        Some("") => return http::response(StatusCode::OK, "text/html; charset=utf-8", page::document(None)),
        Some("api") => serde_urlencoded::from_str::<Question>(request.uri.query().unwrap_or_default()),
        Some(_) => return http::plain(StatusCode::NOT_FOUND, "there is no such page"),
    };
    match question {
        Err(error) => http::plain(StatusCode::BAD_REQUEST, &error.to_string()),
        Ok(question) if question.starts_a_job() && request.method != Method::POST => {
            http::plain(StatusCode::METHOD_NOT_ALLOWED, "use POST")
        }
        Ok(question) => match question.answer(operator).await {
            Ok(json) => http::response(StatusCode::OK, "application/json", json),
            Err(error) if error.downcast_ref().is_some_and(|error: &LinkError| !error.is_final()) => {
                http::plain(StatusCode::BAD_GATEWAY, &format!("{error:#}"))
            }
            Err(error) => http::plain(StatusCode::UNPROCESSABLE_ENTITY, &format!("{error:#}")),
        },
    }
}
