//! Requests: what ties the stages of one piece of work together, across threads and hosts.
//!
//! An id is any `u64` but 0 that the program already passes in its RPCs.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use crate::ENABLED;
use crate::sys::tls;

/// The request that points started on this thread now belong to, or 0.
#[inline(always)]
pub fn current() -> u64 {
    if ENABLED { tls::with(|local| local.request.load(Relaxed)) } else { 0 }
}

/// Makes `id` the thread's request, and returns the one before.
#[doc(hidden)]
#[inline(always)]
pub fn replace(id: u64) -> u64 {
    let outer = current();
    if ENABLED {
        tls::with(|local| local.request.store(id, Relaxed));
    }
    outer
}

/// While it lives, points started on this thread belong to one request. Scopes nest.
///
/// It is not `Send`, and must not be held across `.await`: use [`InRequest`] there.
#[derive(Debug)]
#[must_use = "the scope ends when it is dropped"]
pub struct Scope {
    outer: u64,
    thread: PhantomData<*const ()>,
}

impl Scope {
    #[inline(always)]
    pub fn enter(id: u64) -> Self {
        Self { outer: replace(id), thread: PhantomData }
    }
}

impl Drop for Scope {
    #[inline(always)]
    fn drop(&mut self) {
        replace(self.outer);
    }
}

/// Makes the points that a future starts belong to a request, on whichever thread it is polled.
pub trait InRequest: Future + Sized {
    fn in_request(self, id: u64) -> Scoped<Self> {
        Scoped { future: self, id }
    }
}

impl<F: Future> InRequest for F {}

pin_project_lite::pin_project! {
    /// See [`InRequest`].
    #[derive(Debug)]
    pub struct Scoped<F> {
        #[pin]
        future: F,
        id: u64,
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<F::Output> {
        let _scope = Scope::enter(self.id);
        self.project().future.poll(context)
    }
}

/// The id for a W3C `traceparent` header: the last 16 digits of its trace id, or if those are 0, the first 16.
pub fn from_traceparent(header: &str) -> Option<u64> {
    let mut fields = header.trim().split('-');
    let mut field = |digits| {
        fields.next().filter(|field| field.len() == digits && field.bytes().all(|digit| digit.is_ascii_hexdigit()))
    };
    let [version, trace, parent, flags] =
        [2, 32, 16, 2].map(&mut field).map(|field| u128::from_str_radix(field?, 16).ok());
    // Later versions may add fields.
    let is_valid =
        (version? != 0xff && parent? != 0 && flags.is_some()) && (version != Some(0) || fields.next().is_none());
    [trace? as u64, (trace? >> 64) as u64].into_iter().find(|&id| is_valid && id != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_gives_the_end_of_its_trace_id() {
        let header = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
        assert_eq!(from_traceparent(&format!(" {header}\r\n")), Some(0xa3ce_929d_0e0e_4736));
        assert_eq!(from_traceparent(&format!("01{}-more", &header[2..])), Some(0xa3ce_929d_0e0e_4736));
        assert_eq!(from_traceparent(&header.replace("a3ce929d0e0e4736", &"0".repeat(16))), Some(0x4bf9_2f35_77b3_4da6));
        for invalid in [
            "",
            &header[1..],
            &header[..54],
            &header.replace("4b", "+b"),
            &format!("{header}-more"),
            &format!("ff{}", &header[2..]),
        ] {
            assert_eq!(from_traceparent(invalid), None, "{invalid}");
        }
    }
}
