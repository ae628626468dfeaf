use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ubdiag::{Level, Peer, point, start};

use crate::wire::{Kind, LARGEST_BODY, Link};

#[derive(clap::Args, Debug)]
pub struct Options {
    #[arg(long)]
    master: String,
    /// Requests a second
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u64).range(1..))]
    keys: u64,
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(..=LARGEST_BODY as i64))]
    value_bytes: u32,
    /// The share of reads that are one-sided, in the manner of URMA, from 0 to 1
    #[arg(long, default_value_t = 0.0)]
    one_sided: f32,
    /// Stops after this long
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
}

struct Client {
    master: Link,
    stores: HashMap<Vec<u8>, (Link, Peer)>,
    value_bytes: usize,
}

pub fn run(options: &Options) -> Result<()> {
    ubdiag::set_program_name("kv_client");
    let mut client = Client {
        master: Link::connect(&options.master)?,
        stores: HashMap::new(),
        value_bytes: options.value_bytes as usize,
    };
    let (began, mut is_written) = (Instant::now(), std::collections::HashSet::new());
    let (mut puts, mut gets, mut failures, mut due) = (0_u64, 0_u64, 0_u64, began);
    while options.duration.is_none_or(|duration| began.elapsed() < duration) {
        let key = fastrand::u64(..options.keys);
        let is_get = is_written.contains(&key) && fastrand::f32() < 0.8;
        let read = if fastrand::f32() < options.one_sided { Kind::Fetch } else { Kind::Get };
        let _scope = ubdiag::request::Scope::enter(fastrand::u64(1..));
        let request = if is_get { start!("Client", "Get") } else { start!("Client", "Put") };
        if client.request(if is_get { read } else { Kind::Put }, key)? {
            request.end();
            is_written.insert(key);
        } else {
            request.fail();
            failures += 1;
        }
        *if is_get { &mut gets } else { &mut puts } += 1;
        due += Duration::from_secs(1) / options.rate;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
    }
    println!("puts={puts} gets={gets} failures={failures}");
    Ok(())
}

impl Client {
    /// False if a server refused.
    fn request(&mut self, kind: Kind, key: u64) -> Result<bool> {
        let mut value = vec![0; self.value_bytes];
        fastrand::Rng::with_seed(key).fill(&mut value);
        let mut stage = start!("Client", "Locate", Level::KeyModule);
        let Some(address) = self.master.call(Kind::Locate, key, &[])? else {
            stage.fail();
            return Ok(false);
        };
        let (store, peer) = match self.stores.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let (address, name) = str::from_utf8(new.key())?.split_once(' ').context("the master sent no name")?;
                let connected = (Link::connect(address)?, Peer::new(name));
                new.insert(connected)
            }
        };
        let answer = if kind == Kind::Fetch {
            stage.end();
            read_one_sided(store, *peer, key)?
        } else {
            stage.next(point!("Client", "Transfer", Level::KeyModule));
            stage.set_peer(*peer);
            let answer = store.call(kind, key, if kind == Kind::Put { &value } else { &[] })?.ok_or(());
            stage.end_with(&answer);
            answer
        };
        ensure!(
            kind == Kind::Put || answer.iter().all(|found| *found == value),
            "the value of key {key} came back changed"
        );
        Ok(answer.is_ok())
    }
}

/// The target records nothing, so these three stages against its name are all that can show it to be slow.
fn read_one_sided(target: &mut Link, peer: Peer, key: u64) -> Result<Result<Vec<u8>, ()>> {
    let mut stage = start!("OneSided", "Post", Level::KeyModule);
    stage.set_peer(peer);
    target.send(Kind::Fetch, key, &[])?;
    stage.next(point!("OneSided", "Transfer", Level::KeyModule));
    let completion = target.receive()?;
    stage.next(point!("OneSided", "Completion", Level::KeyModule));
    let value = (completion.kind == Kind::Done && completion.key == key).then_some(completion.body).ok_or(());
    stage.end_with(&value);
    Ok(value)
}
