//! A small sharded key-value store, as an example of instrumenting a service and as the subject of `ubdiag demo`.
//!
//! A client asks the master which storage node has a key, and then moves the value to or from that node over TCP.

mod client;
mod fault;
mod master;
mod store;
mod wire;

pub use fault::Fault;

#[derive(clap::Subcommand, Debug)]
pub enum Role {
    /// Tells clients which storage node has a key. Prints its address
    Master(master::Options),
    /// Holds one shard. Prints its address
    Store(store::Options),
    /// Writes and reads values, and checks them. Prints its own counts at the end
    Client(client::Options),
}

impl Role {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Master(options) => master::run(&options),
            Self::Store(options) => store::run(&options),
            Self::Client(options) => client::run(&options),
        }
    }
}
