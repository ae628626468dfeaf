//! Answers what coordinators ask of this node.

use std::io;
use std::sync::Arc;

use anyhow::Context;
use tokio::sync::Semaphore;
use ubdiag::layout::control::ControlPage;
use ubdiag_protocol::codec::Limit;
use ubdiag_protocol::link::{self, Connection, FrameReader, LinkError};
use ubdiag_protocol::message::{Answer, NodeRequest, Response};
use ubdiag_protocol::report::ShowRequest;

use crate::capture::Capture;
use crate::perfpoint::collector::Departed;
use crate::perfpoint::{LocalView, Reading, Region, show};
use crate::watch::Watch;

const OBSERVING_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Responder {
    pub region: Region,
    pub page: ControlPage,
    pub departed: Departed,
    pub capture: Arc<Capture>,
    pub watch: Arc<Watch>,
}

/// Only a few requests at a time, which bounds what they can cost the node. A simulated node has no `responder`.
pub async fn serve(connection: &Connection, responder: Option<&Responder>) -> Result<(), LinkError> {
    // The others may take seconds, and must not hold up the fetching of requests' stages.
    let [observing, fetching, reading] = [OBSERVING_AT_ONCE, 1, 1].map(|turns| Arc::new(Semaphore::new(turns)));
    loop {
        let (outgoing, incoming) = connection.accept_bi().await?;
        let Ok(request) = FrameReader::new(incoming).next(Limit::Batch).await else { continue };
        let turns = match request {
            NodeRequest::Observe { .. } => observing.clone(),
            NodeRequest::Stages(_) => fetching.clone(),
            _ => reading.clone(),
        };
        let responder = responder.cloned();
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            let answer: Answer = match (responder, request) {
                (Some(responder), request) => {
                    let answered = tokio::task::spawn_blocking(move || responder.answer(request)).await;
                    answered.map_err(anyhow::Error::from).flatten().map_err(|error| format!("{error:#}"))
                }
                (None, NodeRequest::Observe { .. }) => Ok(Response::Observed(Default::default())),
                (None, _) => Err("this node is simulated by 'ubdiag loadgen'".into()),
            };
            // Whoever asked may have given up.
            let _ = link::send_last(outgoing, &answer).await;
        });
    }
}

impl Responder {
    fn answer(&self, request: NodeRequest) -> anyhow::Result<Response> {
        match request {
            NodeRequest::Show(request) => self.show(&request).context("cannot read /dev/shm"),
            NodeRequest::Doctor => Ok(Response::Doctor(crate::doctor::examine(&self.region))),
            NodeRequest::TcpPaths => crate::tcp::paths().map(Response::TcpPaths),
            NodeRequest::Stages(fetch) => Ok(Response::Stages(self.capture.fetch(&fetch))),
            NodeRequest::Processes => {
                show::processes(&self.region).map(Response::Processes).context("cannot read /dev/shm")
            }
            NodeRequest::Observe { job, step } => self.watch.observe(job, step).map(Response::Observed),
        }
    }

    /// What `ubdiag show` prints on this host, or without `ubdiag start` there, the totals of all that the agent saw.
    fn show(&self, request: &ShowRequest) -> io::Result<Response> {
        let reading = match LocalView::find(&self.region) {
            Ok(view) if view.is_own() => view.read(request.view)?,
            _ => {
                // Taken first: a process that departs between the two is then missed for once, and not counted twice.
                let departed = self.departed.totals();
                let mut reading = Reading::take(&self.region, &self.page, request.view)?;
                reading.add_departed(departed);
                reading
            }
        };
        Ok(Response::Show(reading.report(request)))
    }
}
