---
# Makes an operator's file, and its key, on this host.
- name: Get a token to log in with
  ansible.builtin.command:
    cmd: "{{ ubdiag_cluster }} token --role {{ login_role | quote }} --ttl {{ ubdiag_token_ttl }}"
  delegate_to: "{{ ubdiag_admin_host or inventory_hostname }}"
  register: ubdiag_login_token
  changed_when: true
  no_log: true

- name: Log in
  ansible.builtin.shell:
    cmd: >-
      read -r UBDIAG_JOIN_TOKEN && export UBDIAG_JOIN_TOKEN &&
      /usr/bin/ubdiag cluster login --cluster {{ login_file | quote }} --name {{ login_user | quote }}
    stdin: "{{ ubdiag_login_token.stdout | default('') }}"
  become: true
  become_user: "{{ login_user }}"
  changed_when: true
  no_log: true
