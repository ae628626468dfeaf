//! The operator's side of the link. Any coordinator can answer, so a dead one only costs a moment.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ubdiag_protocol::link::{self, LinkError, Refusal};
use ubdiag_protocol::message::{Hello, Request, Response};
use ubdiag_protocol::trust::{Credentials, Role, Token};

use crate::args::OperatorFile;
use crate::render::{self, progress};

/// How long coordinators that are starting, or that drop the connection, are tried again.
const PATIENCE: Duration = Duration::from_secs(8);

/// A coordinator whose disk hangs keeps its connections alive.
const LONGEST_ANSWER: Duration = Duration::from_secs(120);

pub struct Client {
    path: PathBuf,
    credentials: Credentials,
}

pub fn unexpected() -> anyhow::Error {
    anyhow!("the coordinator answered another question than was asked")
}

fn path_of(file: &OperatorFile) -> Result<PathBuf> {
    let from_xdg = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let default =
        || Some(from_xdg.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("ubdiag/cluster.toml"));
    file.path.clone().or_else(default).context("there is no home directory; name the operator's file with --cluster")
}

impl Client {
    pub fn open(file: &OperatorFile) -> Result<Self> {
        let path = path_of(file)?;
        let Some(credentials) = Credentials::load(&path)? else {
            bail!(
                "there is no operator's file at {}; run 'ubdiag cluster login TOKEN', or point --cluster or UBDIAG_CLUSTER at the first coordinator's admin.toml",
                path.display()
            );
        };
        Ok(Self { path, credentials })
    }

    pub async fn login(file: &OperatorFile, token: &Token, user: &str, may_replace: bool) -> Result<()> {
        let path = path_of(file)?;
        ensure!(
            matches!(token.role, Role::Viewer | Role::Admin),
            "this token is for the role {}; login needs a viewer or admin token",
            token.role
        );
        ensure!(
            may_replace || !path.exists(),
            "{} exists; pass --force to replace it, or --cluster FILE to keep both",
            path.display()
        );
        let mut credentials = Credentials::for_operator(token.role, user, token.members.clone())?;
        // The token serves once, so it is not spent until the file is known to be writable.
        let directory =
            std::path::absolute(&path)?.parent().context("the operator's file has no directory")?.to_owned();
        ubdiag_protocol::files::create_private_directory(&directory)?;
        tempfile::tempfile_in(&directory).with_context(|| format!("cannot write in {}", directory.display()))?;
        link::enrol(token, &mut credentials).await.context("cannot log in")?;
        credentials.save(&path)?;
        render::say(&format!(
            "logged in as {} with the role {}; wrote {}",
            credentials.name,
            credentials.role,
            path.display()
        ))
    }

    pub async fn call(&mut self, request: &Request) -> Result<Response> {
        progress::during(
            |elapsed| format!("Waiting for the cluster: {} s", elapsed.as_secs()),
            self.call_patiently(request),
        )
        .await
    }

    async fn call_patiently(&mut self, request: &Request) -> Result<Response> {
        let began = Instant::now();
        loop {
            let (error, may_try_again) =
                match link::dial_any(&self.credentials.members.addresses, &self.credentials, &Hello::Client).await {
                    Err(error) => {
                        let may_try_again = is_starting(&error);
                        (anyhow!(error).context("no coordinator could be used"), may_try_again)
                    }
                    Ok(session) => {
                        // A file that cannot be written still works: an expired certificate is renewed each time.
                        if self.credentials.accept(&session.welcome) {
                            let _ = self.credentials.save(&self.path);
                        }
                        let answered =
                            tokio::time::timeout(LONGEST_ANSWER, link::call(&session.connection, request)).await;
                        match answered.unwrap_or(Err(LinkError::TimedOut)) {
                            Ok(answer) => {
                                link::hang_up(&session).await;
                                return answer.map_err(anyhow::Error::msg);
                            }
                            Err(error) => {
                                let may_try_again = request.is_repeatable() && !error.is_final();
                                (anyhow!(error).context(format!("coordinator {}", session.address)), may_try_again)
                            }
                        }
                    }
                };
            if !may_try_again || began.elapsed() > PATIENCE {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

fn is_starting(error: &LinkError) -> bool {
    match error {
        LinkError::Each(errors) => errors.iter().any(|(_, error)| is_starting(error)),
        other => matches!(other, LinkError::Refused { refusal: Refusal::Unavailable, .. }),
    }
}
