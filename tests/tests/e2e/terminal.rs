//! Commands in a real terminal: tmux.

use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Process, wait_for, wait_until};

struct Tmux<'a>(&'a Cluster<'a>);

impl<'a> Tmux<'a> {
    /// A shell, whose output is also kept in the file `raw`.
    fn start(cluster: &'a Cluster<'a>, columns: usize) -> Self {
        let tmux = Self(cluster);
        let _ = std::fs::remove_file(cluster.host.path("raw"));
        tmux.run(&["new-session", "-d", "-x", &columns.to_string(), "-y", "30", "PS1='$ ' bash --norc"]);
        tmux.run(&["pipe-pane", &format!("cat >{}", cluster.host.path("raw").display())]);
        tmux.wait_for("$");
        tmux
    }

    fn command(&self) -> std::process::Command {
        let (host, mut command) = (self.0.host, self.0.host.command("tmux"));
        command.env("UBDIAG_CLUSTER", &self.0.file).env("U", host.installed("ubdiag")).env_remove("NO_COLOR");
        command.args(["-u", "-f", "/dev/null", "-S", "tmux.socket"]);
        command
    }

    fn run(&self, words: &[&str]) -> String {
        run(self.command().args(words)).success()
    }

    fn enter(&self, line: &str) {
        self.run(&["send-keys", line, "Enter"]);
    }

    /// Lines that the terminal had to wrap are joined again.
    fn screen(&self) -> String {
        self.run(&["capture-pane", "-pJ"])
    }

    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        wait_for(Ok(()), || Some(self.screen()).filter(|screen| !screen.contains(text)).map_or(Ok(()), Err));
        self.screen()
    }

    fn raw(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.0.host.path("raw")).unwrap_or_default()).into_owned()
    }

    fn modes(&self) -> String {
        self.run(&["display", "-p", "#{alternate_on} #{cursor_flag} #{wrap_flag}"])
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        run(self.command().arg("kill-server"));
        wait_until(|| run(self.command().arg("has-session")).stderr.contains("no server"));
    }
}

#[test]
fn watch_fits_does_not_flicker_and_gives_the_terminal_back() {
    let host = Host::local("here");
    let (cluster, coordinator) = Cluster::found(&host);
    let _loadgen =
        Process::spawn(&mut host.ubdiag_command(&format!("loadgen --join {} --nodes 3", cluster.token("agent"))));
    let mut coordinator = Some(coordinator);
    for (columns, setting) in [(80, ""), (200, "NO_COLOR=1")] {
        let tmux = Tmux::start(&cluster, columns);
        let modes = tmux.modes();
        tmux.enter(&format!("echo was-$((1+1)); {setting} $U cluster watch --interval 100"));
        let screen = tmux.wait_for("more lines");
        println!("{screen}");
        assert!(screen.lines().all(|line| line.trim_end().chars().count() < columns), "{screen}");
        assert!(["Nodes: ", "Point7", "P99(ns)", "Slowest"].iter().all(|text| screen.contains(text)), "{screen}");
        wait_until(|| tmux.raw().matches("\x1b[H").count() > 5);
        let raw = tmux.raw();
        assert!(
            !raw.contains("\x1b[2J") && !raw.contains("\x1b[H\x1b[J"),
            "a frame is drawn over the last, not on a cleared screen"
        );
        assert_eq!((raw.matches("\x1b[?1049h").count(), raw.contains("\x1b[1m")), (1, setting.is_empty()));

        tmux.run(&["send-keys", "C-z"]);
        assert!(tmux.wait_for("Stopped").contains("was-2") && tmux.modes() == modes);
        tmux.enter("fg");
        tmux.wait_for("more lines");
        if columns == 200 {
            coordinator.take();
            assert!(tmux.wait_for("Not current: ").contains("Point7"));
        }
        tmux.run(&["send-keys", "C-c"]);
        assert!(!tmux.wait_for("was-2").contains("Point7") && tmux.modes() == modes);
    }
}

#[test]
fn a_long_command_shows_progress_on_a_terminal_and_nowhere_else() {
    let host = Host::local("here");
    let (cluster, _coordinator) = Cluster::found(&host);
    let (tmux, words) =
        (Tmux::start(&cluster, 80), format!("loadgen --join {} --nodes 1 --duration 3s", cluster.token("agent")));
    tmux.enter(&format!("$U {words}"));
    assert!(!tmux.wait_for("have been retired").contains("Reporting ["));
    assert!(tmux.raw().contains("] 2 of 3 s") || tmux.raw().contains("] 1 of 3 s"), "{}", tmux.raw());
    assert!(!host.ubdiag(&words).stderr.contains('\r'));
}
