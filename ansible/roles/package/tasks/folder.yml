---
- name: Find the files
  vars:
    deb_arch: "{{ {'x86_64': 'amd64', 'aarch64': 'arm64'}[ansible_facts.architecture] }}"
    rpm_suffix: "-{{ ubdiag_version | replace('*', '[0-9]*') }}-1.{{ ansible_facts.architecture }}.rpm"
    suffix: "{{ '_%s-1_%s.deb' % (ubdiag_version, deb_arch) if is_deb else rpm_suffix }}"
  ansible.builtin.set_fact:
    ubdiag_files: "{{ query('ansible.builtin.fileglob', *(ubdiag_packages | map('regex_replace', '^(.+)$', ubdiag_package_dir ~ '/\\1' ~ suffix) | list)) }}"

- name: Check that there is one of each
  ansible.builtin.assert:
    that: ubdiag_files | length == ubdiag_packages | length
    fail_msg: >-
      {{ ubdiag_package_dir }} must have one version of each of {{ ubdiag_packages }} for this host, or ubdiag_version must
      choose one; found {{ ubdiag_files }}
    quiet: true

- name: Say what would be installed
  ansible.builtin.debug:
    var: ubdiag_files
  changed_when: true
  when: ansible_check_mode

- name: Install the files
  when: not ansible_check_mode
  vars:
    copies: "{{ ubdiag_files | map('basename') | map('regex_replace', '^', '/var/cache/ubdiag/') | list }}"
  block:
    - name: Copy the files
      ansible.builtin.copy:
        src: "{{ item }}"
        dest: /var/cache/ubdiag/
        mode: "0644"
      loop: "{{ ubdiag_files }}"
      changed_when: false

    # All at once, since each needs the others' exact version. The apt module takes one file.
    - name: Install them with dpkg
      ansible.builtin.command:
        argv: "{{ ['dpkg', '--force-confold', '--skip-same-version', '--install'] + copies }}"
      register: ubdiag_dpkg
      changed_when: "'Setting up' in ubdiag_dpkg.stdout"
      environment: {LC_ALL: C}
      when: is_deb

    - name: Install them with dnf
      ansible.builtin.dnf:
        name: "{{ copies }}"
        disable_gpg_check: true
        disablerepo: "*"
      when: not is_deb
  always:
    - name: Delete the copies
      ansible.builtin.file:
        path: /var/cache/ubdiag
        state: absent
      changed_when: false
