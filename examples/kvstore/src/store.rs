use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use ubdiag::{Level, Tracked, mem_key, point, start};

use crate::fault::{Fault, Plan};
use crate::wire::{self, Kind, Link, Message};

type Values = Mutex<HashMap<u64, (Vec<u8>, Tracked)>>;

#[derive(clap::Args, Debug)]
pub struct Options {
    /// Clients connect to this address, so it must be one that they can reach
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: String,
    #[arg(long)]
    master: String,
    /// What clients call this node as their peer [default: its address]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    plan: Plan,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    ubdiag::set_program_name("kv_store");
    let listener = wire::listen(&options.listen)?;
    let address = listener.local_addr()?.to_string();
    let entry = format!("{address} {}", options.name.as_ref().unwrap_or(&address));
    let registered = Link::connect(&options.master)?.call(Kind::Register, 0, entry.as_bytes())?;
    registered.context("the master has all its storage nodes already")?;
    let values = Values::default();
    wire::serve(&listener, |message, link| {
        if message.kind == Kind::Fetch {
            // This stands for the network card. With a one-sided transport no code of the target runs, so no point does.
            options.plan.maybe_delay(Fault::SlowTarget);
            let value =
                values.lock().unwrap_or_else(PoisonError::into_inner).get(&message.key).map(|(value, _)| value.clone());
            return link.send(
                if value.is_some() { Kind::Done } else { Kind::Failed },
                message.key,
                &value.unwrap_or_default(),
            );
        }
        let request = if message.kind == Kind::Put { start!("Store", "Put") } else { start!("Store", "Get") };
        let key = message.key;
        let outcome =
            if options.plan.strikes(Fault::Errors) { Err(()) } else { access(&values, message, &options.plan) };
        let reply = start!("Store", "Reply", Level::KeyModule);
        // An early return drops both guards, which counts the calls under Not.
        link.send(
            if outcome.is_ok() { Kind::Done } else { Kind::Failed },
            key,
            outcome.as_deref().unwrap_or_default(),
        )?;
        reply.end();
        request.end_with(&outcome);
        Ok(())
    })
}

fn tracked(value: Vec<u8>) -> (Vec<u8>, Tracked) {
    let held = mem_key!("Store", "Value").track(value.as_slice());
    (value, held)
}

fn access(values: &Values, message: Message, plan: &Plan) -> Result<Vec<u8>, ()> {
    let mut stage = start!("Store", "Lock", Level::KeyModule);
    let mut values = values.lock().unwrap_or_else(PoisonError::into_inner);
    let (outcome, delays): (_, &[_]) = if message.kind == Kind::Put {
        stage.next(point!("Store", "Write", Level::KeyModule));
        if plan.strikes(Fault::Leak) {
            std::mem::forget(std::hint::black_box(tracked(message.body.repeat(16))));
        }
        values.insert(message.key, tracked(message.body));
        (Ok(Vec::new()), &[Fault::SlowWrite])
    } else {
        stage.next(point!("Store", "Read", Level::KeyModule));
        (values.get(&message.key).map(|(value, _)| value.clone()).ok_or(()), &[Fault::SlowRead, Fault::Spin])
    };
    plan.maybe_delay(Fault::Contention);
    drop(values);
    delays.iter().for_each(|&fault| plan.maybe_delay(fault));
    stage.end_with(&outcome);
    outcome
}
