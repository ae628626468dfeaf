//! Profiles: where an event happens, by call stack.

use serde::{Deserialize, Serialize};

use super::{Apart, Frames, Origin, Stack, merge_by_key};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sampled {
    CpuTime,
    /// By a name that `--list-events` gives, or in a raw form.
    Event(String),
    /// The time that threads are blocked. Every wait is taken, and none sampled.
    OffCpu,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileRequest {
    pub sampled: Sampled,
    pub frequency: u32,
    pub has_kernel_stacks: bool,
    /// `Module.Point`: only what happens inside that stage.
    pub point: Option<String>,
    /// Of each process. The least are cut to their innermost frame.
    pub most_stacks: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weight {
    pub samples: u64,
    /// Nanoseconds, or events.
    pub amount: u64,
}

impl Weight {
    pub fn add(&mut self, other: Self) {
        (self.samples, self.amount) =
            (self.samples.saturating_add(other.samples), self.amount.saturating_add(other.amount));
    }

    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        let mut sum = Self::default();
        all.into_iter().for_each(|weight| sum.add(weight));
        sum
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub origin: Origin,
    pub stacks: Vec<(Stack, Weight)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProfileReport {
    pub frames: Frames,
    pub profiles: Vec<Profile>,
    pub elapsed_ns: u64,
    pub lost: u64,
    /// Samples whose stacks do not reach their threads' first frames.
    pub partial: u64,
    /// Samples that were outside the stage that was asked for.
    pub outside: u64,
}

impl ProfileReport {
    pub fn processes(&self) -> u32 {
        self.profiles.iter().fold(0, |sum, profile| sum.saturating_add(profile.origin.processes))
    }

    pub(super) fn absorb(&mut self, mut other: Self) {
        let stacks = other.profiles.iter_mut().flat_map(|profile| &mut profile.stacks);
        stacks.flat_map(|(stack, _)| stack).for_each(self.frames.adopter(&other.frames));
        self.profiles.extend(other.profiles);
        self.elapsed_ns = self.elapsed_ns.max(other.elapsed_ns);
        for (own, other) in
            [(&mut self.lost, other.lost), (&mut self.partial, other.partial), (&mut self.outside, other.outside)]
        {
            *own = own.saturating_add(other);
        }
    }

    pub(super) fn combine(&mut self, apart: Apart) {
        merge_by_key(
            &mut self.profiles,
            |profile| profile.origin.largest.key(apart),
            |own, other| {
                own.origin.merge(other.origin);
                own.stacks.extend(other.stacks);
            },
        );
        for profile in &mut self.profiles {
            merge_by_key(&mut profile.stacks, |(stack, _)| stack.clone(), |own, other| own.1.add(other.1));
        }
    }
}

/// An event that can be sampled on a host, or why it cannot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedEvent {
    pub name: String,
    pub kind: String,
    pub unavailable: Option<super::Unavailable>,
}
