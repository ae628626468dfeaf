//! The page in a real browser, the report, and a scrape.

use std::time::Instant;

use ubdiag_tests::browser::Browser;
use ubdiag_tests::{Cluster, Process, http};

use crate::{at_most, command_ms, figure, median, mib};

pub fn time_views(cluster: &Cluster) {
    let (browser, (_server, address)) = (Browser::start(), cluster.ui());
    let first_screen = |_| {
        browser.go("about:blank");
        browser.go(&address);
        browser.settle()
    };
    at_most("the page's first screen, whole", median((0..5).map(first_screen).collect()), "ms", 1000.0);
    let node = cluster.json("nodes")["nodes"][7]["name"].take();
    let (node, id) = (node.as_str().unwrap(), cluster.json("tail Client.Get")["examples"][0].take());
    let point = "point?program=loadgen&point=Module0.Point7";
    let views = [
        "points",
        point,
        &format!("{point}&node={node}"),
        "nodes",
        &format!("node?node={node}"),
        "tail?program=rpc&point=Client.Get",
        &format!("trace?id={}", id.as_str().unwrap()),
        "links",
        "memory",
    ];
    for view in views {
        let drill_down = |_| {
            browser.open(&format!("{address}#/profile"));
            let ms = browser.time(&format!("location.hash = '#/{view}'"));
            assert_eq!(browser.count(".error"), 0, "{}", browser.text("main"));
            ms
        };
        at_most(&format!("  {view:.60}"), median((0..5).map(drill_down).collect()), "ms", 300.0);
    }
    figure("cluster report", command_ms(1, cluster.command("cluster report -o report.html")), "ms");
    figure("  its size", mib(cluster.host.path("report.html").metadata().unwrap().len()), "MiB");
}

pub fn time_scrapes(coordinator: &Process) {
    let log = coordinator.log();
    let url = log.split("metrics are at ").nth(1).unwrap().lines().next().unwrap();
    for (name, accept) in [("text", "text/plain"), ("protobuf", "application/vnd.google.protobuf")] {
        let once = |_| {
            ubdiag_tests::sleep_ms(130);
            let began = Instant::now();
            assert_eq!(
                http::try_send("GET", url, &[("accept", accept), ("accept-encoding", "gzip")], "").unwrap().0,
                200
            );
            began.elapsed().as_secs_f64() * 1e3
        };
        at_most(&format!("a scrape, as {name}"), median((0..9).map(once).collect()), "ms", 200.0);
    }
}
