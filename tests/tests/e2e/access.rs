//! Who gets in, what they may do, and what they are told when not.

use serde_json::json;
use ubdiag_protocol::codec;
use ubdiag_protocol::files::Format;
use ubdiag_protocol::link::{self, LinkError};
use ubdiag_protocol::message::{Hello, Request, Upstream};
use ubdiag_protocol::report::Scope;
use ubdiag_protocol::trust::{Authority, Credentials, Key, Leaf, Role, Secret, Token};
use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Network, Process, columns, needs_root, points, row, sleep_ms, sum, wait_until};

use crate::raw_agent::{self, block_on};

#[test]
fn wrong_expired_and_foreign_tokens_are_refused_with_their_cause() {
    let (host, elsewhere, node) = (Host::local("head"), Host::local("elsewhere"), Host::local("n1"));
    let ((cluster, coordinator), (other, other_coordinator)) = (Cluster::found(&host), Cluster::found(&elsewhere));
    let (good, brief) = (cluster.token("agent"), cluster.run("token --role agent --ttl 1s").success());
    let parsed: Token = good.parse().unwrap();
    let mut foreign: Token = other.token("agent").parse().unwrap();
    foreign.members.addresses = parsed.members.addresses.clone();
    sleep_ms(2100);
    for (token, cause) in [
        (Token { secret: Secret::random(), ..parsed }.reveal(), "the join token is wrong"),
        (brief, "the join token expired"),
        (good[..good.len() - 5].to_owned(), "damaged or incomplete"),
        (cluster.token("viewer"), "for the role viewer"),
        (foreign.reveal(), "foreign CA"),
    ] {
        let refused = run(&mut node.agent_command(&format!("--join {token}")));
        assert!(!refused.stderr.contains(token.trim()), "a token never reaches a log");
        refused.fails_with(cause);
    }
    assert!(
        !node.shm().join(format!("{}.agent", node.region)).exists(),
        "programs do not record for an agent that was refused"
    );
    other_coordinator.terminate().success();
    run(&mut elsewhere.coordinator_command(&format!("--join {}", cluster.token("coordinator"))))
        .fails_with("for another cluster");
    let _agent = node.agent(&format!("--join {good}"));
    assert!(!coordinator.log().contains(&good) && coordinator.log().contains("enrol agent \"n1\" with token"));
}

#[test]
fn an_agent_speaks_only_for_its_own_name_and_makes_no_operators_request() {
    let (host, node, impostor) = (Host::local("head"), Host::local("n1"), Host::local("n1"));
    let (cluster, _coordinator) = Cluster::found(&host);
    let (agent, token) = (cluster.add_agent(&node, ""), cluster.token("agent"));
    run(&mut impostor.agent_command(&format!("--join {token}")))
        .fails_with("the name n1 is already taken by another key");
    let as_agent = Cluster { host: &host, file: node.path("agent/identity.toml") };
    for words in ["show", "nodes", "token --role admin", "revoke n1", "mark x"] {
        as_agent.run(words).fails_with("permission denied: n1 has the role agent");
    }
    block_on(async {
        let (address, mut credentials) = (host.coordinator_address(), raw_agent::enrolled(&token, "n2").await);
        let refusal = async |credentials: &Credentials, name| {
            raw_agent::connect(&address, credentials, name).await.err().unwrap().to_string()
        };
        assert!(
            refusal(&credentials, "n1")
                .await
                .contains("cannot speak as the node \"n1\": the certificate is for the agent n2")
        );
        assert!(refusal(&cluster.credentials(), "n1").await.contains("the certificate is for the admin"));
        let own_authority = Authority::new(&Key::generate().unwrap()).unwrap();
        let now = ubdiag_protocol::clock::wall_ns() / 1_000_000_000;
        credentials.certificate =
            Some(own_authority.issue(&credentials.key.public().unwrap(), Role::Agent, "n2", now).unwrap());
        assert!(refusal(&credentials, "n2").await.contains("foreign CA"));
        credentials.certificate = None;
        assert!(refusal(&credentials, "n2").await.contains("foreign CA"));
    });
    agent.terminate().success();
    node.ubdiag("agent --data-dir agent --name n9").fails_with("cannot speak as n9");
    cluster.run("remove n1").success();
    let _rebuilt = cluster.add_agent(&impostor, "");
    node.agent("").wait_for_log("the name n1 now belongs to another key");
}

#[test]
fn a_bad_frame_closes_its_own_connection_and_no_other() {
    let (host, node) = (Host::local("head"), Host::local("n1"));
    let (cluster, _coordinator) = Cluster::found(&host);
    let (agent, mut driver) = (cluster.add_agent(&node, ""), node.driver("app"));
    driver.ask("load 100");
    let frame =
        |length: u32, version: u16, body: &[u8]| [&length.to_le_bytes()[..], &version.to_le_bytes(), body].concat();
    let framed =
        |message: &Upstream| frame(codec::encode(message).len() as u32, codec::VERSION, &codec::encode(message));
    let [names, batch] = raw_agent::messages(0, 0, vec!["P".into()]);
    let Upstream::Batch(mut malformed) = batch.clone() else { unreachable!() };
    malformed.parts[0].rows[0].histogram.0 = vec![0xff; 3].into();
    let mut cases = vec![
        (frame(100, codec::VERSION, b"short"), "ended inside a frame"),
        (frame(u32::MAX, codec::VERSION, b""), "over the limit"),
        (frame(1, codec::VERSION + 1, b"x"), "version mismatch"),
        (framed(&batch), "names that were not sent"),
        ([framed(&names), framed(&Upstream::Batch(malformed))].concat(), "malformed histogram"),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for length in 20..60 {
        let noise = Vec::from_iter((0..length).map(|_| random.u8(..)));
        cases.extend([(frame(length, codec::VERSION, &noise), "malformed message"), (noise, "version mismatch")]);
    }
    block_on(async {
        let (address, credentials) =
            (host.coordinator_address(), raw_agent::enrolled(&cluster.token("agent"), "rogue").await);
        for (number, (bytes, cause)) in cases.into_iter().enumerate() {
            let session = raw_agent::connect(&address, &credentials, "rogue").await.unwrap();
            // Some go on a stream of their own, as a request would.
            let (mut stream, _answer) = match number > 4 && number % 4 < 2 {
                true => session.connection.open_bi().await.map(|(stream, answer)| (stream, Some(answer))).unwrap(),
                false => (session.outgoing, None),
            };
            stream.write_all(&bytes).await.unwrap();
            stream.finish().unwrap();
            let reason = LinkError::from(session.connection.closed().await).to_string();
            assert!(reason.contains(cause), "case {number}: {reason}");
        }
    });
    cluster.expect_ticks(driver.ask("unload").split(' ').next().unwrap().parse().unwrap());
    assert_eq!(agent.log().matches("connected to").count(), 1);
}

#[test]
fn a_viewer_reads_and_changes_nothing_and_revocation_is_immediate() {
    let (host, node) = (Host::local("head"), Host::local("n1"));
    let (cluster, coordinator) = Cluster::found(&host);
    let (agent, token) = (cluster.add_agent(&node, ""), cluster.token("viewer"));
    let login = |words: &str| {
        run(host
            .ubdiag_command(&format!("cluster login {words}"))
            .env("HOME", host.path(""))
            .env_remove("XDG_CONFIG_HOME"))
    };
    login(&cluster.token("agent")).fails_with("viewer or admin token");
    login(&token).success();
    login(&token).fails_with("exists");
    login(&format!("{token} --cluster second.toml")).fails_with("has been used");
    let viewer = Cluster { host: &host, file: host.path(".config/ubdiag/cluster.toml") };
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&viewer.file.metadata().unwrap()) & 0o777, 0o600);
    for words in ["show", "history", "nodes", "node n1", "status"] {
        viewer.run(words).success();
    }
    for words in ["token --role viewer", "mark x", "revoke n1", "remove n1"] {
        viewer.run(words).fails_with("has the role viewer");
    }
    run(&mut viewer.command("show --node n1")).success();

    let (name, address) = (viewer.credentials().name, host.coordinator_address());
    let reason = block_on(async {
        let session = link::dial(&address, &viewer.credentials(), &Hello::Client).await.unwrap();
        link::call(&session.connection, &Request::Nodes(Scope::last(1))).await.unwrap().unwrap();
        let mut revoke = cluster.command(&format!("cluster revoke {name}"));
        tokio::task::spawn_blocking(move || run(&mut revoke).success()).await.unwrap();
        LinkError::from(session.connection.closed().await).to_string()
    });
    assert!(reason.contains("has been revoked"), "{reason}");
    viewer.run("show").fails_with("has been revoked");
    cluster.run("revoke n1").success();
    agent.wait_for_log("n1 has been revoked");
    assert_eq!(cluster.json("nodes")["nodes"][0]["connected"], false);
    cluster.run("revoke nobody").fails_with("nobody named");
    let admin = cluster.credentials().name;
    for line in [
        format!("audit: {admin}: revoke \"n1\""),
        format!("audit: {admin}: issue viewer token"),
        format!("audit: {name}: show on \"n1\""),
    ] {
        coordinator.wait_for_log(&line);
    }
}

/// Makes it look as if the holder of `file` was given its certificate `age` seconds ago, by the CA on `host`.
pub fn age_certificate(host: &Host, file: &std::path::Path, age: u64) -> u64 {
    let key: Key =
        Format { magic: *b"ubdiagCA", version: 1 }.load(&host.path("coordinator/authority.key")).unwrap().unwrap();
    let (mut credentials, issued) =
        (Credentials::load(file).unwrap().unwrap(), ubdiag_protocol::clock::wall_ns() / 1_000_000_000 - age);
    let certificate = Authority::new(&key).unwrap().issue(
        &credentials.key.public().unwrap(),
        credentials.role,
        &credentials.name,
        issued,
    );
    credentials.certificate = Some(certificate.unwrap());
    credentials.save(file).unwrap();
    issued
}

pub fn issued(file: &std::path::Path) -> u64 {
    Leaf::parse(&Credentials::load(file).unwrap().unwrap().certificate.unwrap()).unwrap().issued
}

#[test]
fn certificates_renew_on_a_live_connection_and_after_expiry() {
    const DAY: u64 = 86_400;
    let (host, node) = (Host::local("head"), Host::local("n1"));
    let (cluster, _coordinator) = Cluster::found(&host);
    cluster.add_agent(&node, "").terminate().success();
    let identity = node.path("agent/identity.toml");
    for age in [7 * DAY / 2 - 3, 400 * DAY] {
        let (old, agent) = (age_certificate(&host, &identity, age), node.agent(""));
        wait_until(|| issued(&identity) >= old + age);
        assert_eq!(agent.terminate().stderr.matches("connected to").count(), 1);
    }
    let old = age_certificate(&host, &cluster.file, 400 * DAY);
    cluster.run("nodes").success();
    assert!(issued(&cluster.file) > old + 399 * DAY);
}

#[test]
fn a_million_names_hit_a_cap_and_replays_and_slow_readers_harm_nobody() {
    let (host, node) = (Host::local("head"), Host::local("n1"));
    let (cluster, coordinator) = Cluster::found(&host);
    let (_agent, mut driver) = (cluster.add_agent(&node, ""), node.driver("app"));
    driver.ask("load 100");
    let (address, token) = (host.coordinator_address(), cluster.token("agent"));
    block_on(async {
        let mut session =
            raw_agent::connect(&address, &raw_agent::enrolled(&token, "flood").await, "flood").await.unwrap();
        let second = raw_agent::second_of(&session);
        for sequence in (0..15_625).chain([7, 15_624, 0]) {
            let [names, batch] =
                raw_agent::messages(sequence, second, (0..64).map(|place| format!("{sequence}_{place}")).collect());
            for message in [Upstream::ForgetNames, names, batch] {
                link::send(&mut session.outgoing, &message).await.unwrap();
            }
        }
        raw_agent::send(&mut session, []).await.unwrap();

        // Asks for far more than flow control lets through, and reads none of it.
        let reader = link::dial(&address, &cluster.credentials(), &Hello::Client).await.unwrap();
        let query = ubdiag_protocol::report::PointsQuery {
            scope: Scope::last(300),
            selection: Default::default(),
            by: Default::default(),
        };
        let mut unread = Vec::new();
        for _ in 0..20 {
            let (outgoing, incoming) = reader.connection.open_bi().await.unwrap();
            link::send_last(outgoing, &Request::Points(query.clone())).await.unwrap();
            unread.push(incoming);
        }
        let mut show = cluster.command("cluster show --node n1 --json");
        assert_eq!(points(&tokio::task::spawn_blocking(move || run(&mut show).json()).await.unwrap()).len(), 120);
    });
    let calls: u64 = driver.ask("unload").split(' ').next().unwrap().parse().unwrap();
    let report = cluster.expect_ticks(1_000_000 + calls);
    // The cap is for each hour, and the test may have run across the start of one.
    assert!(
        [8192 + 1 + 120, 2 * 8192 + 1 + 120].contains(&points(&report).len())
            && row(&report, "(other)")["slowest_node"] == "flood"
    );
    assert_eq!(columns(&cluster.json("show --filter (other)* --by node"), &["node"]), ["flood"]);
    assert_eq!(sum(&cluster.json("show --node n1"), "ticks"), calls);
    assert!(coordinator.memory("VmHWM") < 400 << 20);
}

#[test]
fn blocked_udp_a_small_mtu_and_a_stopped_coordinator_each_name_their_cause() {
    needs_root!();
    let network = Network::new();
    let (head, node) = (network.host("head"), network.host("n1"));
    let (cluster, coordinator) = Cluster::found(&head);
    let (cluster, token) = (cluster.moved_to(&node), cluster.token("agent"));
    head.partition();
    let agent = Process::spawn(&mut node.agent_command(&format!("--join {token}")));
    cluster.run("nodes").fails_with("is its UDP port open in every firewall");
    agent.wait_for_log("is its UDP port open in every firewall");
    head.drop_packets("ip length > 1000");
    cluster.run("nodes").fails_with("MTU is too small");
    head.heal();
    node.shell("ip link set eth0 mtu 1000").success();
    cluster.run("nodes").fails_with("MTU is too small");
    node.shell("ip link set eth0 mtu 1280").success();
    agent.wait_for_log("connected to");
    node.drive("app", &["many 3000"]);
    assert_eq!(cluster.expect_ticks(3000)["coverage"]["missing"], json!([]));
    drop(coordinator);
    cluster.run("nodes").fails_with("is the coordinator running?");
}
