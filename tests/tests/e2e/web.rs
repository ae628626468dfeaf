//! `cluster ui` and `cluster report`, in a real browser. The way through the demo is in `tests/demo.rs`.

use std::io::Write;

use serde_json::json;
use ubdiag_tests::browser::Browser;
use ubdiag_tests::{Cluster, Host, Process, heap, http, stage, wait_until};

const MARKUP: &str = "</script><img/src=x/onerror=document.title='owned'>,\"'&amp;*";

#[test]
fn names_stay_text_and_an_empty_or_lost_cluster_says_so() {
    let host = Host::local("here");
    let ((cluster, coordinator), browser) = (Cluster::found(&host), Browser::start());
    let (_server, address) = cluster.ui();
    browser.open(&address);
    assert!(browser.text("main").contains("No node is here") && browser.text("#coverage").contains("0 of 0 nodes"));

    // A node's name cannot hold markup at all, but its labels can.
    let token = cluster.token("agent");
    host.ubdiag(&format!("agent --data-dir refused --name <img/src=x> --join {token}"))
        .fails_with("invalid agent name");
    let _agent = cluster.add_agent(&host, &format!("--label <i>={MARKUP}"));
    let hex = String::from_iter(MARKUP.bytes().map(|byte| format!("{byte:02x}")));
    host.drive(MARKUP, &[&*format!("named {hex} {hex}"); 3]);
    cluster.expect_ticks(3);
    cluster.run(&format!("mark m{MARKUP}")).success();
    cluster.run("report -o report.html").success();
    assert!(!std::fs::read_to_string(host.path("report.html")).unwrap().contains(&cluster.credentials().name));
    for page in [address.clone(), format!("file://{}", host.path("report.html").display())] {
        let check = || {
            assert!(browser.text("main").contains(MARKUP), "{}", browser.text("main"));
            assert_eq!((browser.count("img"), browser.count(".error")), (0, 0), "{}", browser.text("main"));
            assert_ne!(browser.eval("document.title"), "owned");
        };
        for view in ["nodes", "node?node=here", "points", "overview"] {
            browser.open(&format!("{page}#/{view}"));
            check();
        }
        browser.click(".names a");
        check();
        assert!(browser.text(".facts").contains("100 ns"), "{}", browser.text("main"));
        assert_eq!(browser.errors(), [json!(null); 0]);
    }

    browser.open(&address);
    drop(coordinator);
    browser.click("#controls button");
    assert!(browser.text("main").contains("cannot be reached") && browser.text("#coverage").contains("not known"));
    let _coordinator = host.coordinator("");
    browser.wait_for_text("main", "Points by node");
}

#[test]
fn only_the_page_itself_with_the_secret_is_answered() {
    let host = Host::local("here");
    let (cluster, _coordinator) = Cluster::found(&host);
    let (_server, address) = cluster.ui();
    let (origin, _secret) = address.trim_end_matches('/').rsplit_once('/').unwrap();
    let (api, port) = (format!("{address}api?topic=status"), origin.rsplit(':').next().unwrap());
    let status = |url: &str, headers: &[(&str, &str)]| http::send("GET", url, headers, "").0;
    assert!(http::get(&api).contains("coordinators") && origin.starts_with("http://127.0.0.1:"));
    assert_eq!(status(&api, &[("host", "localhost:1")]), 200, "as through a tunnel");
    for url in [format!("{origin}/"), format!("{origin}/api?topic=status"), format!("{origin}/guess/api?topic=status")]
    {
        assert_eq!(status(&url, &[]), 403, "{url}");
    }
    let foreign = [
        ("host", "site.test"),
        ("host", "127.0.0.1.site.test"),
        ("origin", "http://site.test"),
        ("sec-fetch-site", "same-site"),
    ];
    assert_eq!(foreign.map(|header| status(&api, &[header])), [403; 4]);
    assert_eq!(status(&format!("{address}api?topic=profile&seconds=1"), &[]), 405);
    assert_eq!(status(&format!("{address}api?topic=token"), &[]), 400);
    assert!(
        http::send("GET", &format!("{address}api?topic=why&last=soon"), &[], "").1.contains("Invalid value for --last")
    );

    // A page of another site, even one that knows the secret and whose name resolves to loopback.
    let (site, browser) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Browser::start());
    let site_port = site.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let page = b"HTTP/1.1 200 OK\r\ncontent-type: text/html\r\ncontent-length: 1\r\n\r\nx";
        let answered = site.incoming().flatten().inspect(|mut stream| drop(stream.write_all(page)));
        drop(Vec::from_iter(answered));
    });
    browser.go(&format!("http://site.test:{site_port}/"));
    assert_eq!(browser.eval(&format!("fetch('{api}').then((answer) => answer.text(), () => 'nothing')")), "nothing");
    browser.go(&api.replace(origin, &format!("http://site.test:{port}")));
    assert!(browser.text("body").starts_with("use the address"));
}

#[test]
fn another_local_user_can_neither_ask_nor_read_the_secret() {
    ubdiag_tests::needs_root!();
    let host = Host::local("here");
    let (cluster, _coordinator) = Cluster::found(&host);
    let (server, address) = cluster.ui();
    let (origin, secret) = address.trim_end_matches('/').rsplit_once('/').unwrap();
    let (port, pid) = (origin.rsplit(':').next().unwrap(), server.pid());
    let script = format!(
        "exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET / HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n' >&3; \
         cat - /proc/{pid}/cmdline /proc/{pid}/environ {} <&3",
        cluster.file.display()
    );
    let seen = ubdiag_tests::process::run(host.command_as(65534, "bash").args(["-c", &script]));
    assert!(seen.stdout.contains(" 403 ") && !seen.stdout.contains(secret), "{seen:?}");
    assert_eq!(seen.stderr.matches("Permission denied").count(), 2, "{seen:?}");
}

#[test]
fn the_memory_view_shows_growth_keys_and_the_heap() {
    let host = Host::local("here");
    let (cluster, _coordinator) = Cluster::found(&host);
    let (_agent, (_server, address), browser) = (cluster.add_agent(&host, ""), cluster.ui(), Browser::start());
    let mut leaking = heap::start_sampled(&host, "--sample-bytes 4KiB", &heap::with_glibc());
    let mut with_keys = Process::spawn(host.command(&stage::example("mempoint_demo")).arg("--wait"));
    with_keys.send("");
    leaking.ask("drip 65536");
    wait_until(|| cluster.json("growth")["growing"][0]["program"] == "heap");
    browser.open(&format!("{address}#/memory"));
    assert_eq!((browser.count(".uplot"), browser.count(".error")), (1, 0), "{}", browser.text("main"));
    assert!(browser.text(".flame").contains("site_leak"), "{}", browser.text("main"));
    assert!(browser.text("main").contains("Transaction.Leak"));
    browser.click(".flame button:last-child");
    assert!(browser.count(".flame .caller") > 1 && browser.errors().is_empty());
}
