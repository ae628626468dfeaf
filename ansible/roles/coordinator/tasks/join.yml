---
- name: Retire the coordinator that was here before the host was reimaged
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} remove {{ ubdiag_advertised | quote }}"
  delegate_to: "{{ ubdiag_admin_host }}"
  when: ubdiag_advertised in ubdiag_status.coordinators | rejectattr('reachable') | map(attribute='address')
  changed_when: true
  throttle: 1

- name: Get a coordinator's token
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} token --role coordinator --ttl {{ ubdiag_token_ttl }}"
  delegate_to: "{{ ubdiag_admin_host }}"
  register: ubdiag_token
  changed_when: true
  no_log: true

- name: Start with the token
  ansible.builtin.include_role: {name: common, tasks_from: start}
  vars: {daemon: coordinator, token: "{{ ubdiag_token.stdout }}"}
