#!/usr/bin/env bash
# The playbooks, over ssh, against Debian hosts that boot systemd. It needs root, and a Debian mirror in apt's settings.
set -Eeuo pipefail
cd "$(dirname "$0")/../.."
if [ "${1:-}" != --isolated ]; then
    scripts/setup.sh rollout
    image=${CARGO_TARGET_DIR:-target}/rollout-root
    # shellcheck disable=SC2016 # The format is apt's.
    [ -x "$image/usr/sbin/sshd" ] || debootstrap --variant=minbase \
        --include=systemd,systemd-sysv,dbus,openssh-server,python3,python3-apt,iproute2,g++,cmake,make,ufw,procps bookworm "$image" \
        "$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' | head -1)"
    exec unshare --net --mount "$0" --isolated
fi
# shellcheck source=tests/rollout/hosts.sh
. tests/rollout/hosts.sh
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND" >&2; tail -40 "$work/last.log" >&2' ERR

export ANSIBLE_SSH_ARGS="-F $work/ssh_config -o ControlMaster=auto -o ControlPersist=60s" ANSIBLE_PIPELINING=true \
    ANSIBLE_SSH_CONTROL_PATH_DIR=$work/control ANSIBLE_FORKS=7 ANSIBLE_HOME=$work/ansible ANSIBLE_NOCOLOR=1 LC_ALL=C.UTF-8

play() {
    local began=$SECONDS status=0
    ansible-playbook -i "$work/inventory" -v --diff "$@" </dev/null >"$work/last.log" 2>&1 || status=$?
    cat "$work/last.log" >>"$work/all.log"
    echo "  ${*##*/} took $((SECONDS - began)) s"
    return $status
}
fails() { if "$@"; then return 1; fi; }
changed() { awk '/ changed=[1-9].*unreachable=/ { printf "%s ", $1 }' "$work/last.log"; }
holds() { on 1 "ubdiag $1 --json" | jq -e "$2" >/dev/null; }
reporting() { holds 'cluster nodes' "[.nodes[] | select(.connected).name] | sort | join(\" \") == \"$1\""; }
installed() { on "$1" dpkg-query --show ubdiag | cut -f2; }
step() { echo "== $*"; }

prepare_hosts
for version in 0.6.0 0.6.1; do
    PACKAGE_VERSION=$version scripts/package.sh "${CARGO_TARGET_DIR:-target}" "$(uname -m)" "$work/$version"
done
cat >"$work/inventory" <<EOF
[ubdiag_coordinators]
c1 ansible_host=10.77.0.1
c2 ansible_host=10.77.0.2
c3 ansible_host=10.77.0.3
[ubdiag_operators]
c1
[all:vars]
ansible_user=root
ansible_python_interpreter=/usr/bin/python3
ubdiag_package_dir=$work/0.6.0
[ubdiag_agents]
a4 ansible_host=10.77.0.4 rack='r "4"' ubdiag_packages='["ubdiag", "ubdiag-devel"]'
a5 ansible_host=10.77.0.5 rack=5
a6 ansible_host=10.77.0.6
EOF
install=ansible/playbooks/install.yml
boot 1 2 3 4 5 6
on 2 'ufw allow 22/tcp && ufw --force enable' >/dev/null

step "--check installs nothing"
play $install --check
on 1 test ! -e /usr/bin/ubdiag

step "Six hosts come up, and a second run changes nothing"
play $install
holds 'cluster status' '[.coordinators[] | select(.voter and .reachable)] | length == 3'
holds 'cluster nodes' '[.nodes[].labels.rack] == ["r \"4\"", "5", null]'
[ "$(on 1 ps -o user= -C ubdiag)" = ubdiag ]
on 2 ufw status | grep -q 7420/udp
play $install
[ -z "$(changed)" ]
play $install --check
[ -z "$(changed)" ]

step "A program built on a node shows, and jobs work under the hardened unit"
quick_start() { sed -n "/^## $1/,/^## /p" docs/quick-start.md | awk '/^```/ { inside = !inside; next } inside' | sed s/store-1/a4/; }
tar -c -C examples cpp-service | on 4 tar -x -C /opt
on 4 "cd /opt && $(quick_start 3)" >/dev/null
on 4 "cd /opt; exec &>/dev/null </dev/null; $(quick_start 4)"
quick_start 5 | on 1 bash -e >"$work/last.log"
grep -q 'checksum_service .*Checksum$' "$work/last.log"
on 4 pkill -x yes
on 4 pidwait -x checksum_servic || true
on 1 ubdiag cluster mark load
on 4 "systemd-run -q -u load -p User=nobody sh -c 'until [ -e /opt/enough ]; do echo 5000000; sleep 0.02; done | /opt/built/checksum_service >/tmp/answers'"
eventually holds 'cluster show' '.points | any(.point == "Checksum")'
holds 'profile --node a4 --program checksum_service --duration 2s' '.stacks[0].stack | any(test("Checksum"))'
on 4 "systemd-run -q -u churn -p User=nobody python3 -c 'import time
while True: held = bytes(9000); time.sleep(0.01)'"
holds 'memstat --node a4 --program python3 --duration 2s' 'tostring | test("Py")'
holds 'timeline --node a4 --program python3 --duration 1s' 'tostring | test("nanosleep")'
holds 'doctor --node a4' '[.checks[] | select(.problem) | .ability | select(test("hardware|cycle") | not)] == []'
on 4 systemctl stop churn

step "An unreachable host stops no other, and a later run touches only that one"
sed -i 's/rack=5/rack=55/' "$work/inventory"
echo 'a7 ansible_host=10.77.0.7' >>"$work/inventory"
fails play $install
[ "$(changed)" = "a5 " ]
holds 'cluster nodes' '.nodes[1].labels.rack == "55"'
boot 7
play $install
[ "$(changed)" = "a7 " ]
reporting 'a4 a5 a6 a7'

step "A reimaged agent and a reimaged coordinator enrol again, from a repository"
halt 3 && halt 6 && boot 3 6
python3 -m http.server --bind 10.77.0.254 --directory "$work/0.6.0" 8000 &>/dev/null &
server=$!
for number in 3 6; do on $number rm /etc/apt/sources.list; done
play $install --limit c3,a6 -e 'ubdiag_package_dir= ubdiag_repository_url=http://10.77.0.254:8000 ubdiag_repository_allow_unsigned=true' || { kill $server && false; }
kill $server
reporting 'a4 a5 a6 a7'
holds 'cluster status' '[.coordinators[] | select(.voter and .reachable)] | length == 3'

step "A rolling upgrade halts at a broken host, and loses no call"
on 5 'mkdir /etc/systemd/system/ubdiag-agent.service.d && printf "[Service]\nExecStartPre=/bin/false\n" >/etc/systemd/system/ubdiag-agent.service.d/broken.conf'
fails play ansible/playbooks/upgrade.yml -e "ubdiag_package_dir=$work/0.6.1"
[ "$(installed 3) $(installed 4) $(installed 5) $(installed 6)" = '0.6.1-1 0.6.1-1 0.6.1-1 0.6.0-1' ]
on 5 'rm -r /etc/systemd/system/ubdiag-agent.service.d && systemctl daemon-reload'
play ansible/playbooks/upgrade.yml -e "ubdiag_package_dir=$work/0.6.1" --limit a5,a6,a7
[ "$(installed 7)" = 0.6.1-1 ]
calls=$(on 4 'touch /opt/enough; while systemctl -q is-active load; do sleep 0.1; done; wc -l </tmp/answers')
eventually holds 'cluster show --from load --filter Service.Request' ".points[0].ticks == $calls"
echo "  all $calls calls are there"

step "No token is in a log"
for number in {1..7}; do on "$number" journalctl; done >>"$work/all.log"
fails grep ubd1_ "$work/all.log"

step "Removal keeps only the history, which an install brings back, until it is purged"
left() { for number in {1..7}; do on "$number" 'find /etc /usr /var/lib /var/cache /run /dev/shm /root -iname "*ubdiag*" -prune ! -path /root/.config/ubdiag; pgrep -x ubdiag; true'; done | xargs; }
for number in 1 2 3; do on $number systemctl stop ubdiag-coordinator; done
fails play ansible/playbooks/remove.yml --limit a7
[ -n "$(installed 7)" ]
for number in 1 2 3; do on $number systemctl start --no-block ubdiag-coordinator; done
eventually reporting 'a4 a5 a6 a7'
play ansible/playbooks/remove.yml --limit a7
reporting 'a4 a5 a6'
play ansible/playbooks/remove.yml
[ "$(left)" = '/var/lib/ubdiag /var/lib/ubdiag /var/lib/ubdiag' ] || { left && false; }
play $install --limit c1,c2,c3
holds 'cluster show --from load --filter Service.Request' ".points[0].ticks == $calls"
ansible-galaxy collection install ./ansible </dev/null >"$work/last.log" 2>&1
play ubdiag.cluster.remove -e ubdiag_purge=true
[ -z "$(left)" ]
echo "all passed"
