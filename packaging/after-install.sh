#!/bin/sh
set -e
getent passwd ubdiag >/dev/null ||
    useradd --system --user-group --home-dir /var/lib/ubdiag/coordinator --shell /usr/sbin/nologin ubdiag
ldconfig
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    # A daemon that fails is for its unit to report. The package is whole.
    systemctl try-restart ubdiag-coordinator.service ubdiag-agent.service || true
fi
