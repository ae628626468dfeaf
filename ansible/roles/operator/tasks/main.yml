---
- name: Find the operator's home
  ansible.builtin.getent:
    database: passwd
    key: "{{ ubdiag_operator_user }}"

- name: Look for the operator's file
  ansible.builtin.stat:
    path: &file "{{ ansible_facts.getent_passwd[ubdiag_operator_user][4] }}/.config/ubdiag/cluster.toml"
    get_checksum: false
  register: ubdiag_operator_file

- name: Find the cluster
  ansible.builtin.include_role: {name: common, tasks_from: find_admin}

- name: Log the operator in
  ansible.builtin.include_role: {name: common, tasks_from: login}
  vars:
    login_role: "{{ ubdiag_operator_role }}"
    login_user: "{{ ubdiag_operator_user }}"
    login_file: *file
  when: not ubdiag_operator_file.stat.exists

- name: Check that the operator sees the nodes
  ansible.builtin.command:
    cmd: /usr/bin/ubdiag cluster nodes
  become: true
  become_user: "{{ ubdiag_operator_user }}"
  changed_when: false
