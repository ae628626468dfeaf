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

    - name: Enable and start ubdiag-{{ daemon }}
      ansible.builtin.systemd:
        name: ubdiag-{{ daemon }}
        enabled: true
        state: "{{ 'restarted' if is_stale or token | length > 0 else 'started' }}"
      when: ubdiag_installed.stat.exists or not ansible_check_mode
  always:
    - name: Delete the token
      ansible.builtin.file:
        path: /run/ubdiag-{{ daemon }}.env
        state: absent
      when: token | length > 0
