//! Records the spans of the `tracing` crate as points.
//!
//! ```
//! use tracing_subscriber::prelude::*;
//!
//! tracing_subscriber::registry().with(ubdiag::tracing::Layer::default()).init();
//! ```

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use tracing_core::callsite::Identifier;
use tracing_core::span::{Attributes, Id};
use tracing_core::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::recorder::process;
use crate::span::Span;
use crate::{ENABLED, Level};

/// Times each span from its creation until it closes, as the point `target.name`.
///
/// A span in which an `ERROR` event occurs counts as `Bad`. `TRACE` spans have level 4, `DEBUG` spans level 3, and
/// the others level 1.
#[derive(Debug, Default)]
pub struct Layer {
    points: RwLock<HashMap<Identifier, u16>>,
}

struct Call {
    span: Span,
    failed: bool,
}

impl Layer {
    fn point(&self, metadata: &Metadata) -> u16 {
        let known = self.points.read().unwrap_or_else(PoisonError::into_inner).get(&metadata.callsite()).copied();
        known.unwrap_or_else(|| {
            let point = process::register(metadata.target().as_bytes(), metadata.name().as_bytes());
            self.points.write().unwrap_or_else(PoisonError::into_inner).insert(metadata.callsite(), point);
            point
        })
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Layer {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let level = match *attributes.metadata().level() {
            tracing_core::Level::TRACE => Level::Debug,
            tracing_core::Level::DEBUG => Level::Module,
            _ => Level::SubSystem,
        } as u8;
        if ENABLED
            && process::is_recording(level)
            && let Some(created) = context.span(id)
        {
            let mut span = Span::new(self.point(attributes.metadata()), level);
            span.start();
            created.extensions_mut().replace(Call { span, failed: false });
        }
    }

    fn on_event(&self, event: &Event, context: Context<S>) {
        if *event.metadata().level() == tracing_core::Level::ERROR
            && let Some(span) = context.event_span(event)
            && let Some(call) = span.extensions_mut().get_mut::<Call>()
        {
            call.failed = true;
        }
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        if let Some(span) = context.span(&id)
            && let Some(call) = span.extensions_mut().get_mut::<Call>()
        {
            call.span.end(call.failed);
        }
    }
}
