//! Control state and the commands that change it. Every coordinator applies the same commands, so these are pure.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use ubdiag_protocol::link::Refusal;
use ubdiag_protocol::trust::{Digest, Leaf, Members, PublicKey, Role, fingerprint};
use ubdiag_protocol::vitals::{MOST_RULES, Rule};

const MOST_IDENTITIES: usize = 50_000;
const MOST_TOKENS: usize = 10_000;
const MOST_MARKS: usize = 10_000;
/// A spent token is remembered for this long, so that whoever tries it is told why it fails.
const SPENT_TOKEN_SECONDS: u64 = 7 * 86_400;
const MARK_SECONDS: u64 = 31 * 86_400;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// Counts the changes.
    pub revision: u64,
    /// The revision at which the coordinators last changed.
    pub members_revision: u64,
    pub identities: BTreeMap<String, Identity>,
    authorities: Vec<Authority>,
    tokens: BTreeMap<Digest, Grant>,
    pub marks: BTreeMap<String, u64>,
    pub rules: Vec<Rule>,
    /// The revision at which they last changed.
    pub rules_revision: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub role: Role,
    pub key: PublicKey,
    pub enrolled_at: u64,
    pub is_revoked: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Authority {
    certificate: ByteBuf,
    /// The coordinator that holds its key. Once that is removed, what it signed is good only for renewal.
    holder: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Grant {
    role: Role,
    expires_at: u64,
    is_used_up: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// The first command of a cluster, or of one that is rebuilt from a backup.
    Found(Box<State>),
    IssueToken {
        secret: Digest,
        role: Role,
        now: u64,
        expires_at: u64,
    },
    /// `secret` is `None` for what a coordinator enrols by its own right.
    Enrol {
        secret: Option<Digest>,
        role: Role,
        name: String,
        key: PublicKey,
        now: u64,
    },
    Trust {
        coordinator: String,
        authority: ByteBuf,
    },
    Revoke {
        name: String,
    },
    Remove {
        name: String,
    },
    Mark {
        name: String,
        second: u64,
    },
    /// It replaces a rule for the same programs.
    AddRule(Rule),
    RemoveRule {
        programs: String,
    },
}

/// Why a command changed nothing.
pub type Outcome = Result<(), String>;

/// The words of the audit log.
impl fmt::Display for Command {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let token = |secret: &Digest| u32::from_be_bytes([secret[0], secret[1], secret[2], secret[3]]);
        match self {
            Self::Found(state) if state.revision == 1 => write!(formatter, "create the cluster"),
            Self::Found(_) => write!(formatter, "recover the cluster, and remove all other coordinators"),
            Self::IssueToken { secret, role, now, expires_at } => {
                write!(formatter, "issue {role} token {:08x} for {} s", token(secret), expires_at.saturating_sub(*now))
            }
            Self::Enrol { secret: Some(secret), role, name, .. } => {
                write!(formatter, "enrol {role} {name:?} with token {:08x}", token(secret))
            }
            Self::Enrol { role, name, .. } => write!(formatter, "enrol {role} {name:?}"),
            Self::Trust { coordinator, .. } => write!(formatter, "trust the CA of {coordinator:?}"),
            Self::Revoke { name } => write!(formatter, "revoke {name:?}"),
            Self::Remove { name } => write!(formatter, "remove {name:?}"),
            Self::Mark { name, second } => write!(formatter, "mark {name:?} at {second}"),
            Self::AddRule(Rule { programs, collectors, max_overhead }) => {
                write!(formatter, "collect {collectors:?} of {programs:?}, with the overhead budget {max_overhead}")
            }
            Self::RemoveRule { programs } => write!(formatter, "stop collecting of {programs:?}"),
        }
    }
}

/// A client that has been recognised.
#[derive(Clone, Debug)]
pub struct Caller {
    pub role: Role,
    pub name: String,
    pub leaf: Leaf,
    /// The place of the CA that signed its certificate.
    authority: usize,
}

impl State {
    /// Whether `command` would be applied. The leader asks first, so that refused commands stay out of the log.
    pub fn check(&self, command: &Command) -> Outcome {
        let known = |name: &str| self.identities.get(name).ok_or_else(|| format!("nobody named {name:?} is enrolled"));
        let require = |holds: bool, otherwise: &str| if holds { Ok(()) } else { Err(otherwise.to_owned()) };
        match command {
            Command::Found(_) => require(self.revision == 0, "the cluster exists already"),
            Command::IssueToken { now, .. } => {
                let is_valid = |grant: &&Grant| grant.expires_at > *now && !grant.is_used_up;
                require(
                    self.tokens.values().filter(is_valid).count() < MOST_TOKENS,
                    "there are 10,000 valid tokens already",
                )
            }
            Command::Enrol { secret, role, name, key, now } => {
                self.check_enrolment(secret.as_ref(), *role, name, key, *now)
            }
            Command::Trust { coordinator, authority } => require(
                known(coordinator)?.role == Role::Coordinator && fingerprint(authority).is_some(),
                "that is not a coordinator's CA",
            ),
            Command::Revoke { name } => {
                require(known(name)?.role != Role::Coordinator, "a coordinator is shut out with 'cluster remove'")
            }
            Command::Remove { name } => known(name)
                .and(require(self.members().addresses != [name.as_str()], "the last coordinator cannot be removed")),
            Command::Mark { name, second } => {
                let kept = self.marks.iter().filter(|&(other, at)| other != name && at + MARK_SECONDS > *second);
                require(
                    kept.count() < MOST_MARKS,
                    "there are 10,000 marks of the last 31 days already; use one of their names again",
                )
            }
            Command::AddRule(rule) => {
                rule.globs()?;
                require(rule.max_overhead > 0.0 && rule.collectors.len() <= 8, "the rule is malformed")?;
                let others = self.rules.iter().filter(|other| other.programs != rule.programs);
                require(others.count() < MOST_RULES, "there are 64 rules already; one rule may have several globs")
            }
            Command::RemoveRule { programs } => require(
                self.rules.iter().any(|rule| rule.programs == *programs),
                &format!("there is no rule for {programs:?}; 'ubdiag cluster collect list' lists them"),
            ),
        }
    }

    fn check_enrolment(&self, secret: Option<&Digest>, role: Role, name: &str, key: &PublicKey, now: u64) -> Outcome {
        role.check_name(name)?;
        if self.is_enrolled(role, name, key) {
            return Ok(());
        }
        match secret.map(|secret| self.tokens.get(secret)) {
            Some(None) => {
                return Err("the join token is wrong: this cluster did not issue it, or it expired long ago".into());
            }
            Some(Some(grant)) if grant.expires_at <= now => {
                return Err(format!("the join token expired {} s ago", now - grant.expires_at));
            }
            Some(Some(grant)) if grant.is_used_up => {
                return Err("the join token has been used; only agent tokens serve more than once".into());
            }
            Some(Some(grant)) if grant.role != role => {
                return Err(format!("the join token is for the role {}, not {role}", grant.role));
            }
            _ => {}
        }
        match self.identities.get(name) {
            Some(identity) if identity.is_revoked => Err(revoked(name)),
            Some(_) => Err(format!(
                "the name {name} is already taken by another key; if its host was rebuilt, run 'ubdiag cluster remove {name}' first"
            )),
            None if self.identities.len() >= MOST_IDENTITIES => {
                Err(format!("the cluster has {MOST_IDENTITIES} names already"))
            }
            None => Ok(()),
        }
    }

    pub fn apply(&mut self, command: Command) -> Outcome {
        self.check(&command)?;
        self.revision += 1;
        match command {
            Command::Found(state) => *self = *state,
            Command::IssueToken { secret, role, now, expires_at } => {
                let is_crowded = self.tokens.len() >= MOST_TOKENS;
                self.tokens.retain(|_, grant| match is_crowded {
                    true => grant.expires_at > now && !grant.is_used_up,
                    false => grant.expires_at.saturating_add(SPENT_TOKEN_SECONDS) > now,
                });
                self.tokens.entry(secret).or_insert(Grant { role, expires_at, is_used_up: false });
            }
            Command::Enrol { role, name, key, .. } if self.is_enrolled(role, &name, &key) => {}
            Command::Enrol { secret, role, name, key, now } => {
                if let Some(grant) = secret.and_then(|secret| self.tokens.get_mut(&secret)) {
                    grant.is_used_up = role != Role::Agent;
                }
                self.identities.insert(name, Identity { role, key, enrolled_at: now, is_revoked: false });
            }
            Command::Trust { coordinator, authority } => {
                self.retire(&coordinator);
                self.authorities.push(Authority { certificate: authority, holder: Some(coordinator) });
                self.members_revision = self.revision;
            }
            Command::Revoke { name } => {
                self.identities.get_mut(&name).into_iter().for_each(|identity| identity.is_revoked = true)
            }
            Command::Remove { name } => {
                self.identities.remove(&name);
                self.retire(&name);
            }
            Command::Mark { name, second } => {
                self.marks.retain(|_, at| *at + MARK_SECONDS > second);
                self.marks.insert(name, second);
            }
            Command::AddRule(rule) => {
                self.remove_rule(&rule.programs);
                self.rules.push(rule);
            }
            Command::RemoveRule { programs } => self.remove_rule(&programs),
        }
        Ok(())
    }

    /// The state from which one coordinator begins, alone. All others that it knew are removed.
    pub fn with_sole_coordinator(mut self, name: &str, key: PublicKey, authority: &[u8], now: u64) -> Self {
        self.identities.retain(|_, identity| identity.role != Role::Coordinator);
        self.identities
            .insert(name.to_owned(), Identity { role: Role::Coordinator, key, enrolled_at: now, is_revoked: false });
        self.authorities.iter_mut().for_each(|authority| authority.holder = None);
        self.authorities.push(Authority { certificate: authority.to_vec().into(), holder: Some(name.to_owned()) });
        // A backup lacks the changes made after it. This must still be newer than any that a client has seen.
        self.revision = if self.revision == 0 { 1 } else { self.revision.max(now << 16) + 1 };
        (self.members_revision, self.rules_revision) = (self.revision, self.revision);
        self
    }

    fn remove_rule(&mut self, programs: &str) {
        self.rules.retain(|rule| rule.programs != programs);
        self.rules_revision = self.revision;
    }

    fn retire(&mut self, coordinator: &str) {
        for authority in
            self.authorities.iter_mut().filter(|authority| authority.holder.as_deref() == Some(coordinator))
        {
            authority.holder = None;
            self.members_revision = self.revision;
        }
    }

    pub fn is_enrolled(&self, role: Role, name: &str, key: &PublicKey) -> bool {
        self.identities.get(name).is_some_and(|known| (known.role, &known.key, known.is_revoked) == (role, key, false))
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = (&String, &Identity)> {
        self.identities.iter().filter(move |(_, identity)| identity.role == role)
    }

    pub fn members(&self) -> Members {
        let held = self
            .authorities
            .iter()
            .filter_map(|authority| Some((authority.holder.clone()?, fingerprint(&authority.certificate)?)));
        let (addresses, authorities) = held.unzip();
        Members { revision: self.members_revision, addresses, authorities }
    }

    /// Whether a token with these members was issued by this cluster.
    pub fn knows_any_of(&self, members: &Members) -> bool {
        self.authorities
            .iter()
            .filter_map(|authority| fingerprint(&authority.certificate))
            .any(|known| members.authorities.contains(&known))
    }

    pub fn trusts(&self, authority: &[u8]) -> bool {
        self.members().authorities.iter().any(|known| Some(*known) == fingerprint(authority))
    }

    pub fn recognise(&self, leaf: &Leaf) -> Result<Caller, (Refusal, String)> {
        const FOREIGN: &str =
            "this certificate is from a foreign CA: it belongs to another cluster, so join this one with a token";
        let authority = self.authorities.iter().rposition(|authority| leaf.is_signed_by(&authority.certificate));
        let (authority, (role, name)) =
            authority.zip(leaf.identity.clone()).ok_or((Refusal::Denied, FOREIGN.into()))?;
        let caller = Caller { role, name, leaf: leaf.clone(), authority };
        self.confirm(&caller).map(|()| caller)
    }

    /// Whether a caller that was recognised is still welcome.
    pub fn confirm(&self, Caller { role, name, leaf, authority }: &Caller) -> Result<(), (Refusal, String)> {
        match self.identities.get(name) {
            _ if self.is_enrolled(*role, name, &leaf.key) => Ok(()),
            _ if *role == Role::Coordinator && self.is_retired(*authority) => {
                Err((Refusal::Removed, format!("the coordinator {name} has been removed from the cluster")))
            }
            Some(identity) if identity.is_revoked => Err((Refusal::Denied, revoked(name))),
            Some(_) => Err((Refusal::Denied, format!("the name {name} now belongs to another key"))),
            None => {
                Err((Refusal::Denied, format!("{name} is not enrolled, or has been removed; join again with a token")))
            }
        }
    }

    pub fn wants_renewal(&self, caller: &Caller, now: u64) -> bool {
        caller.leaf.is_due_for_renewal(now) || self.is_retired(caller.authority)
    }

    fn is_retired(&self, authority: usize) -> bool {
        self.authorities.get(authority).is_some_and(|authority| authority.holder.is_none())
    }
}

fn revoked(name: &str) -> String {
    format!("{name} has been revoked; to let it join again, run 'ubdiag cluster remove {name}'")
}

#[cfg(test)]
mod tests {
    use ubdiag_protocol::trust::{self, Key};

    use super::*;

    fn enrol(state: &mut State, secret: u8, role: Role, name: &str, key: u8, now: u64) -> Outcome {
        state.apply(Command::Enrol {
            secret: Some([secret; 32]),
            role,
            name: name.into(),
            key: PublicKey([key; 32]),
            now,
        })
    }

    #[test]
    fn tokens_serve_their_role_until_they_expire_and_only_agents_share_one() {
        let mut state = State::default();
        for (secret, role) in [(1, Role::Agent), (2, Role::Viewer)] {
            state.apply(Command::IssueToken { secret: [secret; 32], role, now: 0, expires_at: 100 }).unwrap();
        }
        enrol(&mut state, 1, Role::Agent, "a", 1, 99).unwrap();
        enrol(&mut state, 1, Role::Agent, "b", 2, 99).unwrap();
        enrol(&mut state, 2, Role::Viewer, "v@h", 3, 99).unwrap();
        let before = state.clone();
        for (outcome, cause) in [
            (enrol(&mut state, 9, Role::Agent, "c", 4, 99), "wrong"),
            (enrol(&mut state, 1, Role::Agent, "c", 4, 100), "expired"),
            (enrol(&mut state, 1, Role::Admin, "c@h", 4, 99), "role agent"),
            (enrol(&mut state, 2, Role::Viewer, "w@h", 4, 99), "has been used"),
            (enrol(&mut state, 1, Role::Agent, "a", 4, 99), "already taken"),
            (enrol(&mut state, 1, Role::Agent, "10.0.0.1:7420", 4, 99), "invalid agent name"),
        ] {
            assert!(outcome.as_ref().unwrap_err().contains(cause), "{outcome:?}");
        }
        assert_eq!(state, before);
        assert_eq!(enrol(&mut state, 1, Role::Agent, "a", 1, 5000), Ok(()), "a retry needs no live token");
    }

    #[test]
    fn a_bound_key_renews_after_expiry_and_after_its_ca_is_gone_but_not_after_revocation() {
        const YEAR: u64 = 365 * 86_400;
        let [old, new] = [(); 2].map(|()| trust::Authority::new(&Key::generate().unwrap()).unwrap());
        let mut state = State::default().with_sole_coordinator("old:1", PublicKey([1; 32]), old.certificate(), YEAR);
        let key = Key::generate().unwrap().public().unwrap();
        state.apply(Command::Enrol { secret: None, role: Role::Agent, name: "a".into(), key, now: YEAR }).unwrap();
        let leaf =
            |ca: &trust::Authority, name| Leaf::parse(&ca.issue(&key, Role::Agent, name, YEAR).unwrap()).unwrap();
        let caller = state.recognise(&leaf(&old, "a")).unwrap();
        assert!(!state.wants_renewal(&caller, YEAR) && state.wants_renewal(&caller, 2 * YEAR));
        assert!(state.recognise(&leaf(&new, "a")).unwrap_err().1.contains("foreign CA"));
        assert!(state.recognise(&leaf(&old, "b")).unwrap_err().1.contains("not enrolled"));

        let mut state = state.with_sole_coordinator("new:1", PublicKey([2; 32]), new.certificate(), YEAR);
        assert!(state.wants_renewal(&state.recognise(&leaf(&old, "a")).unwrap(), YEAR));
        assert_eq!(state.members().addresses, ["new:1"]);
        state.apply(Command::Revoke { name: "a".into() }).unwrap();
        assert!(state.confirm(&caller).unwrap_err().1.contains("revoked"));
    }
}
