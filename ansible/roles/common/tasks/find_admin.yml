---
# Sets ubdiag_admin_host to a coordinator that can change the cluster, or to nothing. It need not be in the play.
- name: Ask each coordinator for the cluster's status  # noqa: run-once[task]
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} status --json"
  delegate_to: "{{ item }}"
  loop: "{{ groups['ubdiag_coordinators'] }}"
  run_once: true
  register: ubdiag_statuses
  changed_when: false
  failed_when: false
  check_mode: false
  ignore_unreachable: true

- name: Choose one that has answered
  vars:
    able: "{{ ubdiag_statuses.results | selectattr('rc', 'defined') | selectattr('rc', 'eq', 0) | list }}"
    # One outside the play is not about to be stopped or removed.
    answers: "{{ able | rejectattr('item', 'in', ansible_play_batch) | list + able }}"
  ansible.builtin.set_fact:
    ubdiag_admin_host: "{{ answers[0].item if answers else '' }}"
    ubdiag_status: "{{ answers[0].stdout | from_json if answers else {'coordinators': []} }}"
