//! When a command that keeps running should end.

use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block_with(tokio::runtime::Builder::new_current_thread().enable_all().build()?, work)
}

pub fn block_with<T>(runtime: tokio::runtime::Runtime, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = runtime.block_on(work);
    // Neither a name lookup that hangs nor a long roll-up, whose file is not in place yet, may hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Ends at SIGINT or SIGTERM, which are caught from the moment of the call.
pub fn on_signal() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

pub async fn after(duration: Option<Duration>) {
    match duration {
        Some(duration) => tokio::time::sleep(duration).await,
        None => std::future::pending().await,
    }
}

pub fn on_signal_or_after(duration: Option<Duration>) -> Result<impl Future<Output = ()>> {
    let signalled = on_signal()?;
    Ok(async move {
        tokio::select! {
            () = signalled => {}
            () = after(duration) => {}
        }
    })
}

/// Runs `refresh` at once and then every `interval`, until it fails or it is time to stop.
pub async fn repeat(
    interval: Duration,
    duration: Option<Duration>,
    mut refresh: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    let stop = on_signal_or_after(duration)?;
    let refreshing = async {
        loop {
            refresh().await?;
            tokio::time::sleep(interval).await;
        }
    };
    tokio::select! {
        biased;
        failed = refreshing => failed,
        () = stop => Ok(()),
    }
}
