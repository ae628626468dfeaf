---
- name: Wait until the nodes report  # noqa: run-once[task]
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} nodes --json"
  delegate_to: "{{ ubdiag_admin_host }}"
  run_once: true
  register: ubdiag_reports
  vars: &reporting
    nodes: "{{ (ubdiag_reports.stdout | default('{}', true) | from_json).nodes | default([]) }}"
    reporting: "{{ nodes | selectattr('connected') | selectattr('silent_ns', 'number') | selectattr('silent_ns', 'lt', 5e9) | map(attribute='name') }}"
  until: ansible_play_batch is subset(reporting)
  retries: "{{ ubdiag_tries }}"
  delay: 2
  changed_when: false
  # Only the nodes that are silent are to fail.
  ignore_errors: true

- name: Check that this node reports
  vars: *reporting
  ansible.builtin.assert:
    that: inventory_hostname in reporting
    fail_msg: The node does not report. See 'journalctl -u ubdiag-agent' there, and that UDP reaches the coordinators
    quiet: true
