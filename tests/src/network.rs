//! Test hosts on a bridge of their own, and faults between them. No packet can leave it.

use std::cell::Cell;

use crate::Host;

pub struct Network {
    switch: Host,
    hosts: Cell<u32>,
}

impl Network {
    #[expect(clippy::new_without_default, reason = "it starts processes")]
    pub fn new() -> Self {
        let switch = Host::isolated("switch", 0);
        switch.shell("ip link add bridge0 type bridge && ip link set bridge0 up").success();
        Self { switch, hosts: Cell::new(0) }
    }

    /// Each host's monotonic clock is hours from the others'.
    pub fn host(&self, name: &str) -> Host {
        self.hosts.set(self.hosts.get() + 1);
        let number = self.hosts.get();
        let mut host = Host::isolated(name, number * 10_000);
        host.address = format!("10.74.0.{number}");
        let (inside, outside, port) =
            (host.init_pid().to_string(), self.switch.init_pid().to_string(), format!("port{number}"));
        let pair = ["link", "add", "eth0", "netns", &inside, "type", "veth", "peer", "name", &port, "netns", &outside];
        crate::process::run(std::process::Command::new("ip").args(pair)).success();
        self.switch.shell(&format!("ip link set {port} master bridge0 up")).success();
        host.shell(&format!("ip address add {}/24 dev eth0 && ip link set eth0 up", host.address)).success();
        host
    }
}

impl Host {
    /// Drops the packets from and to other hosts that match an nftables expression, until [`heal`](Self::heal).
    pub fn drop_packets(&self, matching: &str) {
        let chain =
            |hook, side| format!("chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 {matching} drop; }}");
        let (input, output) = (chain("input", "iifname"), chain("postrouting", "oifname"));
        self.shell(&format!("nft flush ruleset; nft -f - <<<'table ip faults {{ {input}; {output}; }}'")).success();
    }

    pub fn partition(&self) {
        self.drop_packets("ip protocol udp");
    }

    pub fn lose_packets(&self, percent: u32) {
        self.drop_packets(&format!("numgen random mod 100 < {percent}"));
    }

    pub fn heal(&self) {
        self.shell("nft flush ruleset").success();
    }

    /// Runs `work` on a thread whose sockets are on this host.
    pub fn on_its_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = std::fs::File::open(format!("/proc/{}/ns/net", self.init_pid())).unwrap();
        let enter_and_work = || {
            rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&namespace), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }
}
