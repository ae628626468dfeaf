//! `profile` and `timeline`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ubdiag_protocol::report::{Findings, ProfileReport, ProfileRequest, Sampled, Subject, TimelineRequest};

use super::{About, Reach, Style, View, unexpected};
use crate::args::observe::{Sampling, Waits};
use crate::export::{Stacks, perfetto};
use crate::render::profile::{Contrast, Events, Profiled};
use crate::render::timeline::Timelines;
use crate::render::{self, Output};

pub struct Profile<'a> {
    options: &'a Sampling,
    /// Of the nodes that are compared with their peers.
    own: Option<ProfileReport>,
}

impl<'a> Profile<'a> {
    pub fn new(options: &'a Sampling) -> Self {
        Self { options, own: None }
    }

    fn sampled(&self) -> Sampled {
        match self.options.event.as_deref() {
            _ if self.options.off_cpu => Sampled::OffCpu,
            None | Some("cpu-clock" | "task-clock") => Sampled::CpuTime,
            Some(name) => Sampled::Event(name.into()),
        }
    }
}

fn profile(findings: Option<Findings>) -> Result<ProfileReport> {
    match findings {
        Some(Findings::Profile(report)) => Ok(report),
        None => Ok(ProfileReport::default()),
        Some(_) => unexpected(),
    }
}

impl View for Profile<'_> {
    fn subject(&self, reach: Reach, _: Option<Duration>) -> Subject {
        Subject::Profile(ProfileRequest {
            sampled: self.sampled(),
            frequency: self.options.frequency,
            has_kernel_stacks: self.options.kernel,
            point: self.options.point.clone(),
            most_stacks: match reach {
                Reach::Here => None,
                Reach::Node => Some(100_000),
                Reach::Cluster => Some(2000),
            },
        })
    }

    fn style(&self) -> Style {
        Style::AT_THE_END
    }

    fn take_own(&mut self, findings: Option<Findings>) -> Result<()> {
        self.own = Some(profile(findings)?);
        Ok(())
    }

    fn show(&mut self, findings: Option<Findings>, about: &About, output: &mut Output) -> Result<()> {
        let (all, sampled) = (profile(findings)?, self.sampled());
        let shown = match &self.own {
            Some(own) => {
                ensure!(own.processes() > 0, "no matching process runs on that node");
                ensure!(all.processes() > own.processes(), "there are no peers: no other node runs a matching process");
                Contrast::new(own, &all, self.options, about).and_then(|contrast| output.emit(&contrast))
            }
            None => output.emit(&Profiled::new(&all, &sampled, self.options, about)),
        };
        let Some(destination) = &self.options.output else { return shown };
        let report = self.own.as_ref().unwrap_or(&all);
        let measures = [("samples", "count"), render::profile::measure(&sampled)];
        let stacks = report.profiles.iter().flat_map(|profile| &profile.stacks);
        let samples = stacks.map(|(stack, weight)| (&stack[..], vec![weight.samples, weight.amount])).collect();
        let duration = Some(Duration::from_nanos(report.elapsed_ns));
        destination
            .write(&Stacks { frames: &report.frames, measures: &measures, main: 1, samples, duration })
            .and(shown)
    }
}

pub struct EventList;

impl View for EventList {
    fn subject(&self, _: Reach, _: Option<Duration>) -> Subject {
        Subject::Events
    }

    fn style(&self) -> Style {
        Style::AT_THE_END
    }

    fn show(&mut self, findings: Option<Findings>, _: &About, output: &mut Output) -> Result<()> {
        let Some(Findings::Events(events)) = findings else { return unexpected() };
        output.emit(&Events(events))
    }
}

pub struct Timeline<'a>(pub &'a Waits);

impl View for Timeline<'_> {
    fn subject(&self, _: Reach, _: Option<Duration>) -> Subject {
        Subject::Timeline(TimelineRequest { wants_intervals: self.0.output.is_some() })
    }

    fn style(&self) -> Style {
        Style::AT_THE_END
    }

    fn show(&mut self, findings: Option<Findings>, about: &About, output: &mut Output) -> Result<()> {
        let Some(Findings::Timelines(mut timelines)) = findings else { return unexpected() };
        let shown = output.emit(&Timelines::new(&mut timelines, self.0.top, about));
        let Some(path) = &self.0.output else { return shown };
        perfetto::write(&timelines, path).with_context(|| format!("cannot write {}", path.display())).and(shown)
    }
}
