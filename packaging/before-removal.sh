#!/bin/sh
# dpkg says "remove", and rpm counts the versions that stay.
if [ "$1" = remove ] || [ "$1" = 0 ]; then
    [ ! -d /run/systemd/system ] || systemctl --quiet disable --now ubdiag-agent.service ubdiag-coordinator.service
    # Programs record for as long as this page is there.
    rm -f /dev/shm/ubdiag_shm_default.agent /dev/shm/ubdiag_shm_default.agent.lock
fi
