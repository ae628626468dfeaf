//! `ubdiag show`, as a whole command.

use ubdiag_tests::{Host, sleep_ms};

use crate::{at_most, command_ms, figure};

pub fn run() {
    for threads in [1, 16] {
        let host = Host::local("bench");
        host.ubdiag("start --perflog").success();
        let mut driver = host.driver("app");
        driver.ask(&format!("load 1600 {threads}"));
        sleep_ms(2000);
        at_most(
            &format!("show, 120 points on {threads} running threads"),
            command_ms(15, host.ubdiag_command("show")),
            "ms",
            20.0,
        );
        for view in ["--detail", "--perflog"] {
            figure(&format!("  {view}"), command_ms(7, host.ubdiag_command(&format!("show {view}"))), "ms");
        }
    }
    for (description, is_named) in [("one program", true), ("a row each", false)] {
        let host = Host::started();
        let mut drivers = Vec::from_iter((0..64).map(|_| host.driver(if is_named { "app" } else { "" })));
        drivers.iter_mut().for_each(|driver| drop(driver.ask("many 256 200")));
        at_most(
            &format!("show, 64 processes of 256 points, {description}"),
            command_ms(9, host.ubdiag_command("show")),
            "ms",
            200.0,
        );
        figure("  --json", command_ms(5, host.ubdiag_command("show --json")), "ms");
        figure("  history, of 14 such records", command_ms(1, host.ubdiag_command("history")), "ms");
        figure("  clear", command_ms(3, host.ubdiag_command("clear")), "ms");
    }
}
