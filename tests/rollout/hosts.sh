# shellcheck shell=bash
# Hosts that boot systemd and sshd, on a bridge in the caller's own network and mount namespaces. It sets $work.

image=$PWD/${CARGO_TARGET_DIR:-target}/rollout-root
work=$(mktemp -d)
declare -A booted

prepare_hosts() {
    trap halt_all EXIT
    mount -t tmpfs run /run
    ip link set lo up
    ip link add hosts type bridge
    ip address add 10.77.0.254/24 dev hosts
    ip link set hosts up
    ssh-keygen -q -t ed25519 -N '' -f "$work/key"
    install -D -m 600 "$work/key.pub" "$image/root/.ssh/authorized_keys"
    printf '%s\n' "IdentityFile $work/key" 'User root' 'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' \
        'LogLevel ERROR' 'ConnectTimeout 3' 'ServerAliveInterval 5' >"$work/ssh_config"
    for number in 1 2 3 4 5 6 7; do
        ip netns add "h$number"
        ip link add "h$number" type veth peer name eth0 netns "h$number"
        ip link set "h$number" master hosts up
        ip -n "h$number" address add "10.77.0.$number/24" dev eth0
        ip -n "h$number" link set eth0 up
    done
}

# The trees in which each systemd needs a group of its own.
trees() { awk '$3 == "cgroup2" || $4 ~ /name=systemd/ { print $2 }' /proc/mounts; }

# What a host writes is lost when it halts, so booting it again reimages it.
boot() {
    for number; do
        (
            for tree in $(trees); do
                mkdir -p "$tree/ubdiag-test-$$-$number"
                echo "$BASHPID" >"$tree/ubdiag-test-$$-$number/cgroup.procs"
            done
            exec systemd-nspawn -q -D "$image" --volatile=overlay --register=no --keep-unit --console=pipe -M "h$number" \
                --network-namespace-path="/run/netns/h$number" --capability=all --system-call-filter='bpf perf_event_open' -b
        ) </dev/null >"$work/h$number.log" 2>&1 &
        booted[$number]=$!
    done
    for number; do eventually on "$number" true; done
}

halt() {
    kill "${booted[$1]}"
    wait "${booted[$1]}" || true
    unset "booted[$1]"
    for tree in $(trees); do find "$tree/ubdiag-test-$$-$1" -depth -type d -delete || true; done
}

halt_all() {
    for number in "${!booted[@]}"; do halt "$number"; done
    rm -rf "$work"
}

on() { ssh -F "$work/ssh_config" "10.77.0.$1" "${@:2}"; }

eventually() {
    for _ in {1..60}; do
        "$@" &>/dev/null && return
        sleep 1
    done
    "$@"
}
