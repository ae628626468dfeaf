---
- name: Write coordinator.toml
  ansible.builtin.template:
    src: coordinator.toml.j2
    dest: /etc/ubdiag/coordinator.toml
    mode: "0644"

- name: Open the port
  ansible.builtin.include_role: {name: common, tasks_from: firewall}
  vars: {is_open: true}

- name: See what this coordinator has
  ansible.builtin.stat:
    path: "{{ item }}"
    get_checksum: false
  loop: [/var/lib/ubdiag/coordinator/control.redb, "{{ ubdiag_admin_file }}"]
  register: ubdiag_state

- name: Start a coordinator that has joined already
  ansible.builtin.include_role: {name: common, tasks_from: start}
  vars: {daemon: coordinator, token: ""}
  when: ubdiag_state.results[0].stat.exists

- name: Find the cluster
  ansible.builtin.include_role: {name: common, tasks_from: find_admin}

- name: Make the cluster
  ansible.builtin.include_tasks: found.yml
  when: not ubdiag_admin_host

- name: Join the cluster
  ansible.builtin.include_tasks: join.yml
  when: not ubdiag_state.results[0].stat.exists and inventory_hostname != ubdiag_admin_host and not ansible_check_mode

- name: Give root an admin's file
  ansible.builtin.include_role: {name: common, tasks_from: login}
  vars: {login_role: admin, login_user: root, login_file: "{{ ubdiag_admin_file }}"}
  when: not ubdiag_state.results[1].stat.exists and inventory_hostname != ubdiag_admin_host and not ansible_check_mode

- name: Check the coordinator
  ansible.builtin.include_tasks: check.yml
  when: not ansible_check_mode
