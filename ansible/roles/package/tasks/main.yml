---
- name: Check where the packages come from
  ansible.builtin.assert:
    that:
      - (ubdiag_package_dir ~ ubdiag_repository_url) | length > 0
      - (ubdiag_package_dir ~ ubdiag_repository_key_url) | length > 0 or ubdiag_repository_allow_unsigned | bool
    fail_msg: Set ubdiag_package_dir, or ubdiag_repository_url with ubdiag_repository_key_url or ubdiag_repository_allow_unsigned
    quiet: true

- name: Find the kind of host
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", pkg_mgr, platform]

- name: See whether all the packages are installed
  ansible.builtin.command:
    cmd: "{{ 'dpkg-query --show --showformat=${db:Status-Status}' if ansible_facts.pkg_mgr == 'apt' else 'rpm -q' }} {{ ubdiag_packages | join(' ') }}"
  register: ubdiag_query
  changed_when: false
  failed_when: false
  check_mode: false

- name: Install the packages
  ansible.builtin.include_tasks: "{{ 'folder' if ubdiag_package_dir else 'repository' }}.yml"
  vars:
    is_deb: "{{ ansible_facts.pkg_mgr == 'apt' }}"
  when: >-
    ubdiag_upgrade | default(false) or not ubdiag_installed.stat.exists or ubdiag_query.rc != 0
    or ubdiag_query.stdout is search('not-installed|config-files')
