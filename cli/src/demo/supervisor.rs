//! The process that starts the demo's cluster and, in the end, removes every trace of it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use tempfile::TempDir;
use ubdiag::layout::region::DIRECTORY;
use ubdiag_agent::perfpoint::Region;
use ubdiag_kvstore::Fault;
use ubdiag_protocol::message::{Request, Response};
use ubdiag_protocol::trust::Role;

use super::FAULTY_NODE;
use crate::args::OperatorFile;
use crate::args::daemons::Demo;
use crate::cluster::client::{Client, unexpected};
use crate::{render, stop};

/// Begins the one line that the supervisor prints if all went well. The rest of it is the operator's file.
pub const READY: &str = "ready ";
const NODES: [(&str, &str); 3] = [("node-1", "rack=a"), (FAULTY_NODE, "rack=a"), ("node-3", "rack=b")];
const PATIENCE: Duration = Duration::from_secs(30);

struct Cluster {
    directory: TempDir,
    /// Begins the name of each node's region.
    prefix: String,
    children: Vec<(PathBuf, Child)>,
}

pub async fn run(options: &Demo) -> Result<()> {
    let (stop, parent) = (stop::on_signal_or_after(options.duration)?, getppid());
    if !options.keep {
        set_parent_process_death_signal(Some(Signal::TERM))?;
    }
    let start = async {
        let directory = tempfile::Builder::new().prefix("ubdiag-demo-").tempdir()?;
        let mut cluster =
            Cluster { directory, prefix: format!("ubdiag_demo_{:08x}_", fastrand::u32(..)), children: Vec::new() };
        cluster.start(options.fault).await.map(|admin_file| (cluster, admin_file))
    };
    let (_cluster, admin_file) = start.await.inspect_err(|error| drop(render::say(&format!("{error:#}"))))?;
    render::print(&format!("{READY}{}\n", admin_file.display()))?;
    if options.keep || getppid() == parent {
        stop.await;
    }
    Ok(())
}

impl Cluster {
    async fn start(&mut self, fault: Fault) -> Result<PathBuf> {
        let admin_file = self.directory.path().join("coordinator/admin.toml");
        self.spawn("coordinator", None, &["coordinator", "--data-dir", "coordinator", "--listen", "127.0.0.1:0"])?;
        self.wait_for(&admin_file).await?;
        let request = Request::Token { role: Role::Agent, ttl_seconds: PATIENCE.as_secs() };
        let Response::Token(token) =
            Client::open(&OperatorFile { path: Some(admin_file.clone()) })?.call(&request).await?
        else {
            return Err(unexpected());
        };
        for (node, label) in NODES {
            self.spawn(node, Some(&token), &["agent", "--data-dir", node, "--name", node, "--label", label])?;
        }
        for (node, _) in NODES {
            let page = Region::parse(&format!("{}{node}", self.prefix)).map_err(anyhow::Error::msg)?.agent_page();
            self.wait_for(page.as_str().as_ref()).await?;
        }
        let master = self.serve(NODES[0].0, &["kvstore", "master"])?;
        for (node, _) in NODES {
            let planted = ["--fault", &fault.to_string(), "--fault-delay=50ms", "--fault-share=0.05"];
            let fault = if node == FAULTY_NODE { &planted[..] } else { &[] };
            self.serve(node, &[&["kvstore", "store", "--master", &master, "--name", node], fault].concat())?;
        }
        for (node, _) in NODES {
            self.spawn(node, None, &["kvstore", "client", "--master", &master, "--one-sided=0.2"])?;
        }
        Ok(admin_file)
    }

    /// Runs this binary as on the host `node`.
    fn spawn(&mut self, node: &str, token: Option<&str>, arguments: &[&str]) -> Result<&mut Child> {
        let log = self.directory.path().join(format!("{}-{node}.log", self.children.len()));
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).current_dir(self.directory.path()).stdout(Stdio::piped()).stderr(File::create(&log)?);
        command
            .env("UBDIAG_SHM_PATH", format!("{}{node}", self.prefix))
            .env("UBDIAG_JOIN_TOKEN", token.unwrap_or_default());
        Ok(&mut self.children.push_mut((log, command.spawn()?)).1)
    }

    /// Returns the address that the server prints.
    fn serve(&mut self, node: &str, arguments: &[&str]) -> Result<String> {
        let output = self.spawn(node, None, arguments)?.stdout.take().context("no pipe")?;
        BufReader::new(output).lines().next().context("the example store did not start")?.map_err(Into::into)
    }

    async fn wait_for(&mut self, path: &std::path::Path) -> Result<()> {
        let began = Instant::now();
        while !path.exists() {
            for (log, child) in &mut self.children {
                if child.try_wait()?.is_some() {
                    bail!(
                        "{}",
                        std::fs::read_to_string(log)?.lines().last().unwrap_or("a process ended without a word")
                    );
                }
            }
            if began.elapsed() > PATIENCE {
                bail!("{} did not appear within {} s", path.display(), PATIENCE.as_secs());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for (_, child) in self.children.iter_mut().rev() {
            let _ = child.kill().and_then(|()| child.wait());
        }
        for entry in std::fs::read_dir(DIRECTORY).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(self.prefix.as_bytes()) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}
