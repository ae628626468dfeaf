use std::sync::{Mutex, PoisonError};

use ubdiag::{Level, point, start};

use crate::fault::{Fault, Plan};
use crate::wire::{self, Kind};

#[derive(clap::Args, Debug)]
pub struct Options {
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: String,
    /// The number of storage nodes. No key has a place until all have registered
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    shards: u64,
    #[command(flatten)]
    plan: Plan,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    ubdiag::set_program_name("kv_master");
    let stores = Mutex::new(Vec::<Vec<u8>>::new());
    wire::serve(&wire::listen(&options.listen)?, |message, link| {
        if message.kind == Kind::Register {
            let mut stores = stores.lock().unwrap_or_else(PoisonError::into_inner);
            let has_room = (stores.len() as u64) < options.shards;
            stores.extend(has_room.then_some(message.body));
            return link.send(if has_room { Kind::Done } else { Kind::Failed }, 0, &[]);
        }
        let mut stage = start!("Master", "Lock", Level::KeyModule);
        let stores = stores.lock().unwrap_or_else(PoisonError::into_inner);
        stage.next(point!("Master", "Locate", Level::KeyModule));
        options.plan.maybe_delay(Fault::Contention);
        let is_ready = stores.len() as u64 == options.shards && !options.plan.strikes(Fault::Errors);
        let found = is_ready.then(|| stores[(message.key % options.shards) as usize].clone()).ok_or(());
        drop(stores);
        stage.end_with(&found);
        link.send(if is_ready { Kind::Done } else { Kind::Failed }, message.key, &found.unwrap_or_default())
    })
}
