//! `coordinator --metrics`, scraped by a real Prometheus.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};
use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Process, http, number, row, stage, wait_for};

const SERVING: &str = "--metrics 127.0.0.1:0";

/// The address that follows `before` in a log.
fn logged_address(process: &Process, before: &str) -> String {
    process.wait_for_log(before);
    process.log().split(before).nth(1).unwrap().split(['/', '\n', ' ']).next().unwrap().into()
}

fn endpoint(coordinator: &Process) -> String {
    logged_address(coordinator, "metrics are at http://")
}

/// The sum of the samples whose lines begin so.
fn scraped(endpoint: &str, start: &str) -> f64 {
    let text = http::get(&format!("http://{endpoint}/metrics"));
    text.lines()
        .filter(|line| line.starts_with(start))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

struct Prometheus {
    address: String,
    _process: Process,
}

impl Prometheus {
    fn start(host: &Host, name: &str, targets: &[String], flags: &[&str]) -> Self {
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [stage::repository().join("packaging/prometheus-rules.yml")],
            "scrape_configs": [{ "job_name": "ubdiag", "static_configs": [{ "targets": targets }] }],
        });
        std::fs::write(host.path(&format!("{name}.yml")), config.to_string()).unwrap();
        let files = [format!("--config.file={name}.yml"), format!("--storage.tsdb.path={name}")];
        let process =
            Process::spawn(host.command("prometheus").args(files).args(flags).arg("--web.listen-address=127.0.0.1:0"));
        process.wait_for_log("Server is ready");
        Self { address: logged_address(&process, "msg=\"Listening on\" address="), _process: process }
    }

    fn value(&self, query: &str) -> Option<f64> {
        let form = [("content-type", "application/x-www-form-urlencoded")];
        let (_, answer) =
            http::send("POST", &format!("http://{}/api/v1/query", self.address), &form, &format!("query={query}"));
        serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"][0]["value"][1].as_str()?.parse().ok()
    }
}

#[test]
fn prometheus_counts_each_call_once_from_three_coordinators_and_agrees_on_the_p99() {
    let hosts = ["a", "b", "c"].map(Host::local);
    let mut coordinators = vec![hosts[0].coordinator(SERVING)];
    let cluster = Cluster { host: &hosts[0], file: hosts[0].path("coordinator/admin.toml") };
    coordinators.extend(
        hosts[1..].iter().map(|host| host.coordinator(&format!("{SERVING} --join {}", cluster.token("coordinator")))),
    );
    let (endpoints, _agent) = (Vec::from_iter(coordinators.iter().map(endpoint)), cluster.add_agent(&hosts[0], ""));
    let native = Prometheus::start(&hosts[0], "native", &endpoints, &["--enable-feature=native-histograms"]);
    let classic = Prometheus::start(&hosts[0], "classic", &endpoints, &[]);

    // The second run is a restart of the program.
    let calls = Vec::from_iter((1..=200).map(|step| format!("record 0 {} 5", 1000 * step * step + 77)));
    for total in [1000.0, 2000.0] {
        hosts[0].drive("a\"b\\c\nd", &Vec::from_iter(calls.iter().map(String::as_str)));
        endpoints
            .iter()
            .for_each(|endpoint| wait_for(total, || scraped(endpoint, "ubdiag_point_duration_seconds_count")));
    }
    let shown = cluster.expect_ticks(2000);
    let p99 = number(&shown["points"][0]["p99_ns"]) as f64 / 1e9;
    let of_one = |name: &str| format!("({name} and on (job, instance) job:ubdiag_chosen_coordinator:info)");
    let (whole, buckets) = (of_one("ubdiag_point_duration_seconds"), of_one("ubdiag_point_duration_seconds_bucket"));
    wait_for(Some(2000.0), || native.value(&format!("histogram_count(sum{whole})")));
    wait_for(Some(6000.0), || classic.value("sum(ubdiag_point_duration_seconds_count)"));
    wait_for(Some(2000.0), || classic.value(&format!("sum{}", of_one("ubdiag_point_duration_seconds_count"))));
    let mut found = [None; 2];
    wait_for(true, || {
        found = [
            native.value(&format!("histogram_quantile(0.99, sum{whole})")),
            classic.value(&format!("histogram_quantile(0.99, sum by (le) {buckets})")),
        ];
        found.iter().all(Option::is_some)
    });
    let [fine, coarse] = found.map(|seconds| seconds.unwrap() / p99);
    assert!((0.97..1.03).contains(&fine) && (0.4..2.5).contains(&coarse), "{found:?} against {p99}");
    assert!(classic.value("min(ubdiag_node_certificate_expiry_timestamp_seconds) - time()") > Some(6.0 * 86_400.0));

    std::fs::write(hosts[0].path("scraped"), http::get(&format!("http://{}/metrics", endpoints[0]))).unwrap();
    hosts[0].shell("promtool check metrics <scraped").success();
    assert_eq!(classic.value("count(ALERTS)"), None);
    coordinators.truncate(1);
    wait_for(Some(1.0), || classic.value("count(ALERTS{alertname='UbdiagQuorumLost'})"));
}

#[test]
fn the_rules_fire_only_when_they_should() {
    let promtool = |words: &str| run(stage::build_command("promtool").args(words.split(' '))).success();
    promtool("check rules --lint=all --lint-fatal packaging/prometheus-rules.yml");
    promtool("test rules tests/programs/rules_test.yml");
}

#[test]
fn series_are_bounded_and_stalled_scrapers_hold_up_nothing() {
    let host = Host::local("here");
    let coordinator = host.coordinator(&format!("{SERVING} --metrics-by node --metrics-series 1500"));
    let (cluster, endpoint) =
        (Cluster { host: &host, file: host.path("coordinator/admin.toml") }, endpoint(&coordinator));
    let loadgen =
        Process::spawn(&mut host.ubdiag_command(&format!("loadgen --join {} --nodes 15", cluster.token("agent"))));
    wait_for(1500.0, || scraped(&endpoint, "ubdiag_metrics_series "));

    // Some never finish asking, and the others never read their megabytes.
    let stall = |number| {
        let mut stream = TcpStream::connect(&endpoint).unwrap();
        stream
            .write_all(if number % 4 == 0 { b"GET /metrics HTTP/1.1\r\nhost: x\r\n\r\n" } else { b"GET /met" })
            .unwrap();
        stream
    };
    let _stalled = Vec::from_iter((0..100).map(stall));
    let reported = loadgen.terminate().success();
    let calls: u64 = reported.split(' ').nth(3).unwrap().parse().unwrap();
    let shown = cluster.expect_ticks(calls);
    assert!(number(&row(&shown, "Point7")["ticks"]) > 0);
    wait_for(calls as f64, || scraped(&endpoint, "ubdiag_point_duration_seconds_count"));
    assert!(scraped(&endpoint, "ubdiag_point_duration_seconds_count{program=\"(other)\"") > 0.0);
    assert_eq!(http::get(&format!("http://{endpoint}/metrics")).matches("_seconds_count{").count(), 1501);
    host.ubdiag(&format!("coordinator --data-dir other --listen 127.0.0.1:0 --metrics {endpoint}"))
        .fails_with("cannot serve metrics on");
}
