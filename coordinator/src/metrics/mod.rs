//! `coordinator --metrics`: the Prometheus endpoint.

mod exposition;
mod health;
mod totals;

use std::collections::HashMap;
use std::io::Write;
use std::net::TcpListener;
use std::sync::{Arc, Once};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use ubdiag_protocol::report::{Group, GroupBy};

use self::totals::Totals;
use crate::history::Block;
use crate::http::{self, Method, Request, Response, StatusCode, header};
use crate::query;
use crate::serve::Coordinator;

/// Each stalled scraper holds its answer, of up to 4 KB for each series.
const LIMITS: http::Limits = http::Limits { connections: 8, deadline: Duration::from_secs(30) };

pub struct MetricsOptions {
    pub address: String,
    pub by: GroupBy,
    pub most_series: usize,
}

pub struct Exporter {
    by: GroupBy,
    unknown_label: Once,
    counted: Mutex<Counted>,
    /// One scrape is prepared at a time, so that scrapers can take no more than one core.
    turn: Arc<Semaphore>,
}

struct Counted {
    points: Totals,
    lost_calls: HashMap<String, u64>,
    replays: Replays,
}

/// History asks again for batches that it has lost, which have been counted here already.
#[derive(Default)]
struct Replays {
    losses: u64,
    sealed_until: u64,
    resent_until: u64,
}

impl Replays {
    /// Returns the second before which this seal's batches may be coming for the second time.
    fn note_seal(&mut self, losses: u64, until: u64) -> u64 {
        let last_seal = std::mem::replace(&mut self.sealed_until, until);
        if std::mem::replace(&mut self.losses, losses) != losses {
            self.resent_until = if last_seal == 0 { until } else { last_seal };
        }
        self.resent_until
    }
}

impl Exporter {
    pub fn bind(options: &MetricsOptions) -> Result<(Arc<Self>, TcpListener)> {
        let address = &options.address;
        let listener = TcpListener::bind(address).with_context(|| format!("cannot serve metrics on {address}"))?;
        let counted = Counted {
            points: Totals::new(options.most_series),
            lost_calls: HashMap::new(),
            replays: Replays::default(),
        };
        Ok((
            Arc::new(Self {
                by: options.by.clone(),
                unknown_label: Once::new(),
                counted: counted.into(),
                turn: Semaphore::new(1).into(),
            }),
            listener,
        ))
    }

    /// Adds the blocks that have just been sealed, up to `now`. `losses` is history's count of them.
    pub fn count(&self, coordinator: &Coordinator, mut blocks: Vec<Arc<Block>>, losses: u64, now: u64) {
        let resent_until = self.counted.lock().replays.note_seal(losses, now);
        blocks.retain(|block| block.index.window.from >= resent_until);
        let rows =
            query::totals(&blocks, &self.by).inspect_err(|error| tracing::error!("metrics lack a second: {error}"));
        if let (GroupBy::Label(key), Ok(rows)) = (&self.by, &rows)
            && !rows.is_empty()
            && rows.keys().all(|(_, group)| *group == Group::Label(None))
        {
            self.unknown_label
                .call_once(|| tracing::warn!("no reporting node has the label {key:?} that --metrics-by names"));
        }
        let mut counted = self.counted.lock();
        rows.into_iter().flatten().for_each(|(key, stats)| counted.points.add(key, &stats, now));
        let attendances = blocks.iter().flat_map(|block| &block.index.nodes);
        for (node, attendance) in attendances.filter(|(_, attendance)| attendance.lost_calls > 0) {
            let lost = counted.lost_calls.entry(node.name.clone()).or_default();
            *lost = lost.saturating_add(attendance.lost_calls);
        }
        let state = coordinator.state.borrow();
        counted.lost_calls.retain(|name, _| state.identities.contains_key(name));
    }

    pub async fn serve(self: Arc<Self>, coordinator: Arc<Coordinator>, listener: TcpListener) -> Result<()> {
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        match http::serve(listener, LIMITS, |request| self.clone().answer(coordinator.clone(), request)).await {}
    }

    async fn answer(self: Arc<Self>, coordinator: Arc<Coordinator>, request: Request) -> Response {
        if request.uri.path() != "/metrics" {
            return http::plain(StatusCode::NOT_FOUND, "the metrics are at /metrics");
        } else if ![Method::GET, Method::HEAD].contains(&request.method) {
            return http::plain(StatusCode::METHOD_NOT_ALLOWED, "use GET");
        }
        let turn = self.turn.clone().acquire_owned().await;
        let scraped = tokio::task::spawn_blocking(move || (self.scrape(&coordinator, &request), turn).0).await;
        scraped
            .map_err(Into::into)
            .flatten()
            .unwrap_or_else(|error| http::plain(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()))
    }

    fn scrape(&self, coordinator: &Coordinator, request: &Request) -> Result<Response> {
        let (points, lost_calls) = {
            let counted = self.counted.lock();
            (counted.points.families(&group_label(&self.by)), counted.lost_calls.clone())
        };
        let families = Vec::from_iter(health::families(coordinator, &lost_calls).into_iter().chain(points));
        let (content_type, body) = if http::header_of(request, "accept").contains("application/vnd.google.protobuf") {
            (exposition::PROTOBUF, exposition::protobuf(&families))
        } else {
            (exposition::TEXT, exposition::text(&families))
        };
        if !http::header_of(request, "accept-encoding").contains("gzip") {
            return Ok(http::response(StatusCode::OK, content_type, body));
        }
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&body)?;
        let mut response = http::response(StatusCode::OK, content_type, encoder.finish()?);
        response.headers_mut().insert(header::CONTENT_ENCODING, header::HeaderValue::from_static("gzip"));
        Ok(response)
    }
}

/// The prefix keeps a node's label apart from ours and from Prometheus's own, such as `instance`.
fn group_label(by: &GroupBy) -> String {
    match by {
        GroupBy::Label(key) => format!("label_{}", key.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")),
        _ => "node".into(),
    }
}

#[test]
fn what_is_resent_after_a_loss_is_left_out_from_the_very_next_seal() {
    let mut replays = Replays::default();
    assert_eq!(
        [(0, 10), (0, 11), (1, 12), (1, 13)].map(|(losses, until)| replays.note_seal(losses, until)),
        [0, 0, 11, 11]
    );
}
