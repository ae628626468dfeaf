//! From the name that a program gives its peer to a node.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use super::Member;

/// `None` for an alias that several nodes have, such as a container bridge's address.
pub struct PeerNames<'a>(HashMap<String, Option<&'a str>>);

impl<'a> PeerNames<'a> {
    pub fn new(members: &'a [Member]) -> Self {
        let mut nodes = HashMap::new();
        for member in members {
            let name = &*member.node.name;
            for alias in member
                .aliases
                .iter()
                .map(String::as_str)
                .chain([name])
                .flat_map(|alias| [Some(host_of(alias)), short_name(alias)])
                .flatten()
            {
                nodes
                    .entry(alias)
                    .and_modify(|node: &mut Option<_>| _ = node.take_if(|other| *other != name))
                    .or_insert(Some(name));
            }
        }
        // A node's own name comes ahead of another's alias.
        nodes.extend(members.iter().map(|member| (member.node.name.to_ascii_lowercase(), Some(&*member.node.name))));
        Self(nodes)
    }

    /// Its node's name, or else its own.
    pub fn resolve(&self, peer: &str) -> String {
        self.node_of(peer).unwrap_or(peer).to_owned()
    }

    /// A peer's domain is never dropped: `db.example.com` need not be the node `db`.
    pub fn node_of(&self, peer: &str) -> Option<&'a str> {
        *self.0.get(&host_of(peer))?
    }
}

/// Without a port, in one spelling.
fn host_of(peer: &str) -> String {
    match peer
        .parse::<SocketAddr>()
        .map(|address| address.ip())
        .or_else(|_| peer.trim_matches(['[', ']']).parse::<IpAddr>())
    {
        Ok(address) => address.to_canonical().to_string(),
        Err(_) => peer.split(':').next().unwrap_or(peer).trim_end_matches('.').to_ascii_lowercase(),
    }
}

/// A host name without its domain.
fn short_name(peer: &str) -> Option<String> {
    let host = host_of(peer);
    host.split_once('.').filter(|_| host.parse::<IpAddr>().is_err()).map(|(short, _)| short.to_owned())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::history::NodeInfo;

    #[test]
    fn host_names_and_addresses_resolve_unless_they_are_shared() {
        let member = |name: &str, aliases: &[&str]| Member {
            node: Arc::new(NodeInfo { name: name.into(), labels: Default::default() }),
            aliases: aliases.iter().map(|&alias| alias.into()).collect(),
            enrolled_at: 0,
            round_trip: None,
        };
        let members =
            [member("Store-7", &["h7.example.org", "10.0.0.7", "fd00::7", "172.17.0.1"]), member("b", &["172.17.0.1"])];
        let names = PeerNames::new(&members);
        for peer in [
            "store-7",
            "Store-7:80",
            "h7",
            "H7.example.org.:1",
            "10.0.0.7:9000",
            "[fd00:0::7]:1",
            "[::ffff:10.0.0.7]:1",
        ] {
            assert_eq!(names.node_of(peer), Some("Store-7"), "{peer}");
        }
        assert_eq!(
            ["172.17.0.1:80", "10.0.0.8", "h7.example.com", "(other)", ""].map(|peer| names.node_of(peer)),
            [None; 5]
        );
    }
}
