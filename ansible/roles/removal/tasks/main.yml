---
- name: Find the cluster
  ansible.builtin.include_role: {name: common, tasks_from: find_admin}

# When all of them go, they stay members, so that the cluster comes back with its history.
- name: See whether coordinators remain
  ansible.builtin.set_fact:
    ubdiag_leaves_coordinators: "{{ groups['ubdiag_coordinators'] is not subset(ansible_play_hosts_all) }}"

- name: Check that the cluster can be told, since this host would stay missing in it for good
  ansible.builtin.assert:
    that: ubdiag_admin_host | length > 0 or ansible_check_mode
    fail_msg: >-
      No host of the group ubdiag_coordinators answers 'ubdiag cluster status', so nothing is removed.
      If the cluster is gone, include them in the play
    quiet: true
  when: ubdiag_installed.stat.exists and ubdiag_leaves_coordinators

- name: Stop the agent, which sends its last calls
  ansible.builtin.systemd:
    name: ubdiag-agent
    state: stopped
  when: ubdiag_installed.stat.exists

- name: Read the names of this host's admin and operator  # noqa: command-instead-of-module
  ansible.builtin.command:
    argv: [sed, -n, 's/^name = "\(.*@.*\)"$/\1/p', "{{ ubdiag_admin_file }}", "~{{ ubdiag_operator_user }}/.config/ubdiag/cluster.toml"]
  register: ubdiag_names
  changed_when: false
  failed_when: false
  check_mode: false

- name: Retire this host from the cluster
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} remove {{ item | quote }}"
  delegate_to: "{{ ubdiag_admin_host or inventory_hostname }}"
  vars:
    member: "{{ [ubdiag_advertised] * ('ubdiag_coordinators' in group_names) }}"
    operators: "{{ ubdiag_names.stdout_lines if 'ubdiag_coordinators' in group_names or 'ubdiag_operators' in group_names else [] }}"
  loop: "{{ [inventory_hostname] * ('ubdiag_agents' in group_names) + (member + operators) * ubdiag_leaves_coordinators }}"
  when: ubdiag_admin_host | length > 0 and ubdiag_installed.stat.exists
  register: ubdiag_retired
  changed_when: ubdiag_retired.rc == 0
  failed_when: ubdiag_retired.rc != 0 and 'nobody named' not in ubdiag_retired.stderr
  throttle: 1

- name: Close the port
  ansible.builtin.include_role: {name: common, tasks_from: firewall}
  vars: {is_open: false}
  when: "'ubdiag_coordinators' in group_names"

- name: Find the kind of host
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", pkg_mgr]

- name: Remove the packages, which stops the daemons
  ansible.builtin.package:
    name: [ubdiag-static, ubdiag-devel, ubdiag]
    state: absent
    purge: "{{ true if ansible_facts.pkg_mgr == 'apt' else omit }}"

- name: Find the segments, and apt's copies of the packages
  ansible.builtin.find:
    paths: "{{ ['/dev/shm'] + ['/var/cache/apt/archives'] * (ansible_facts.pkg_mgr == 'apt') }}"
    patterns: [ubdiag_shm_default*, ubdiag*.deb]
  register: ubdiag_segments

- name: Delete what the packages leave
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  vars:
    keeps_history: "{{ 'ubdiag_coordinators' in group_names and not ubdiag_purge | bool }}"
    leftovers:
      - /etc/ubdiag
      - /etc/apt/sources.list.d/ubdiag.list
      - /usr/share/keyrings/ubdiag.asc
      - /etc/yum.repos.d/ubdiag.repo
      - /var/lib/ubdiag{{ '/agent' if keeps_history else '' }}
    operator_files: ["~{{ ubdiag_operator_user }}/.config/ubdiag/cluster.toml"]
  loop: "{{ leftovers + operator_files * ('ubdiag_operators' in group_names) + ubdiag_segments.files | map(attribute='path') | list }}"

- name: Delete the coordinator's user
  ansible.builtin.user:
    name: ubdiag
    state: absent
  when: "'ubdiag_coordinators' not in group_names or ubdiag_purge | bool"
