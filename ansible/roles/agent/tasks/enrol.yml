---
- name: See whether the node has a certificate
  ansible.builtin.command:
    cmd: grep -q ^certificate /var/lib/ubdiag/agent/identity.toml
  register: ubdiag_certificate
  changed_when: false
  failed_when: false
  check_mode: false

- name: List the nodes  # noqa: run-once[task]
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} nodes --json"
  delegate_to: "{{ ubdiag_admin_host }}"
  run_once: true
  register: ubdiag_listed
  changed_when: false
  check_mode: false

- name: Find this node among them
  ansible.builtin.set_fact:
    ubdiag_node: "{{ (ubdiag_listed.stdout | from_json).nodes | selectattr('name', 'eq', inventory_hostname) | first | default({}) }}"

- name: Leave a revoked node out
  ansible.builtin.assert:
    that: not ubdiag_node.revoked | default(false)
    fail_msg: This node has been revoked. To let it in again, run 'ubdiag cluster remove {{ inventory_hostname }}'
    quiet: true

- name: Free the name of a node that has been reimaged
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} remove {{ inventory_hostname | quote }}"
  delegate_to: "{{ ubdiag_admin_host }}"
  when: ubdiag_node | length > 0 and ubdiag_certificate.rc != 0
  changed_when: true

- name: Get an agent's token
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} token --role agent --ttl {{ ubdiag_token_ttl }}"
  delegate_to: "{{ ubdiag_admin_host }}"
  when: not ubdiag_node or ubdiag_certificate.rc != 0
  register: ubdiag_token
  changed_when: true
  no_log: true

- name: Start the agent
  ansible.builtin.include_role: {name: common, tasks_from: start}
  vars: {daemon: agent, token: "{{ ubdiag_token.stdout | default('') }}"}
