---
- name: Wait until this coordinator votes and the cluster has a leader
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} status --json"
  register: ubdiag_health
  until: >-
    ubdiag_health.rc == 0 and (ubdiag_health.stdout | from_json).leader is string and ubdiag_advertised in
    (ubdiag_health.stdout | from_json).coordinators | selectattr('reachable') | selectattr('voter') | map(attribute='address')
  retries: "{{ ubdiag_tries }}"
  delay: 2
  changed_when: false
