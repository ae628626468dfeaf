---
- name: Write agent.toml
  ansible.builtin.template:
    src: agent.toml.j2
    dest: /etc/ubdiag/agent.toml
    mode: "0644"

- name: Find the cluster
  ansible.builtin.include_role: {name: common, tasks_from: find_admin}

- name: Check that a coordinator answers
  ansible.builtin.assert:
    that: ubdiag_admin_host | length > 0 or ansible_check_mode
    fail_msg: No host of the group ubdiag_coordinators answers 'ubdiag cluster status'
    quiet: true

- name: Enrol and start
  ansible.builtin.include_tasks: enrol.yml
  when: ubdiag_admin_host | length > 0

- name: Check the nodes
  ansible.builtin.include_tasks: check.yml
  when: not ansible_check_mode
