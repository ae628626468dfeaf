---
# A cluster that is only out of reach must never get a rival.
- name: Check that there is no cluster yet
  vars:
    seen: "{{ groups['ubdiag_coordinators'] | map('extract', hostvars) | selectattr('ubdiag_state.results', 'defined') | map(attribute='ubdiag_state') }}"
    members: "{{ seen | map(attribute='results') | map('last') | selectattr('stat.exists') }}"
    founder: "{{ hostvars[ansible_play_hosts[0]].ubdiag_state }}"
    joiners: "{{ seen | reject('eq', founder) | map(attribute='results') | map('first') | selectattr('stat.exists') }}"
  ansible.builtin.assert:
    that: (seen | length == groups['ubdiag_coordinators'] | length or ubdiag_is_new | bool) and not members and not joiners
    fail_msg: >-
      No coordinator answers. A cluster is made only if none has been in one. If some are out of reach and there is no
      cluster yet, pass -e ubdiag_is_new=true
    quiet: true

- name: Found it on the first coordinator
  when: inventory_hostname == ansible_play_hosts[0] and not ansible_check_mode
  block:
    - name: Start the first coordinator
      ansible.builtin.include_role: {name: common, tasks_from: start}
      vars: {daemon: coordinator, token: ""}

    - name: Give root the first admin's file
      ansible.builtin.copy:
        src: /var/lib/ubdiag/coordinator/admin.toml
        dest: "{{ ubdiag_admin_file }}"
        remote_src: true
        mode: "0600"
      diff: false

- name: Note who has founded it
  ansible.builtin.set_fact:
    ubdiag_admin_host: "{{ ansible_play_hosts[0] }}"
