//! Uses the Rust SDK from asynchronous code and through `tracing`, with known answers.

use std::time::Duration;

use tracing_subscriber::prelude::*;
use ubdiag::request::InRequest;
use ubdiag::{point, start};

#[tokio::main(worker_threads = 2)]
async fn main() {
    ubdiag::set_program_name("rust_driver");
    tracing_subscriber::registry().with(ubdiag::tracing::Layer::default()).init();
    let request = async |number: u32| {
        let mut stage = start!("Async", "Wait");
        tokio::time::sleep(Duration::from_millis(20)).await;
        stage.next(point!("Async", "Reply"));
        tokio::task::yield_now().await;
        stage.end_with(&if number.is_multiple_of(10) { Err(()) } else { Ok(()) });
    };
    // Spawning demands that the guard be `Send`.
    for task in Vec::from_iter((0..100).map(|number| tokio::spawn(request(number).in_request((number + 1).into())))) {
        task.await.unwrap();
    }
    let cancelled = async {
        let stage = start!("Async", "Cancelled");
        std::future::pending::<()>().await;
        stage.end();
    };
    tokio::time::timeout(Duration::from_millis(1), cancelled).await.unwrap_err();
    for number in 0..5 {
        let _outer = tracing::info_span!(target: "traced", "outer").entered();
        let _inner = tracing::debug_span!(target: "traced", "inner").entered();
        if number == 0 {
            tracing::error!("it failed");
        }
    }
}
