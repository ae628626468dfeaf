use clap::Parser;

/// A small sharded key-value store, instrumented with PerfPoints.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    role: ubdiag_kvstore::Role,
}

fn main() -> anyhow::Result<()> {
    Arguments::parse().role.run()
}
