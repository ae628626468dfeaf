---
# Starts ubdiag-DAEMON, with a token if there is one. The token passes through a file that only root can read.
- name: Start the daemon
  block:
    - name: Hand over the token
      ansible.builtin.copy:
        content: "UBDIAG_JOIN_TOKEN={{ token }}\n"
        dest: /run/ubdiag-{{ daemon }}.env
        mode: "0600"
      when: token | length > 0
      no_log: true
      diff: false

    # Also after a run that changed the file and then failed.
    - name: See whether the daemon is older than its settings
      ansible.builtin.stat:
        path: "{{ item }}"
        get_checksum: false
      loop: ["/run/systemd/units/invocation:ubdiag-{{ daemon }}.service", "/etc/ubdiag/{{ daemon }}.toml"]
      register: ubdiag_ages

    - name: Restart it, the coordinators one at a time
      ansible.builtin.systemd:
        name: ubdiag-{{ daemon }}
        state: restarted
      vars:
        started: "{{ ubdiag_ages.results[0].stat }}"
      when: started.exists and (token | length > 0 or started.mtime < ubdiag_ages.results[1].stat.mtime)
      throttle: "{{ 1 if daemon == 'coordinator' else 0 }}"

    - name: Enable and start ubdiag-{{ daemon }}
      ansible.builtin.systemd:
        name: ubdiag-{{ daemon }}
        enabled: true
        state: started
      when: ubdiag_installed.stat.exists or not ansible_check_mode
  rescue:
    # Without its token, a new coordinator's next try would found a cluster of its own.
    - name: Keep a daemon that has not joined from trying again
      ansible.builtin.systemd:
        name: ubdiag-{{ daemon }}
        enabled: false
        state: stopped
      when: token | length > 0

    - name: Give up on this host
      ansible.builtin.fail:
        msg: ubdiag-{{ daemon }} has not started. See 'journalctl -u ubdiag-{{ daemon }}' there
  always:
    - name: Delete the token
      ansible.builtin.file:
        path: /run/ubdiag-{{ daemon }}.env
        state: absent
      when: token | length > 0
