---
- name: Install from an apt repository
  when: is_deb
  block:
    - name: Fetch the signing key
      ansible.builtin.get_url:
        url: "{{ ubdiag_repository_key_url }}"
        dest: /usr/share/keyrings/ubdiag.asc
        mode: "0644"
      when: ubdiag_repository_key_url | length > 0

    - name: Add the repository to apt
      ansible.builtin.copy:
        content: "deb [{{ 'signed-by=/usr/share/keyrings/ubdiag.asc' if ubdiag_repository_key_url else 'trusted=yes' }}] {{ ubdiag_repository_url }} ./\n"
        dest: /etc/apt/sources.list.d/ubdiag.list
        mode: "0644"
      register: ubdiag_source

    - name: Install with apt
      ansible.builtin.apt:
        name: "{{ ubdiag_packages }}"
        state: "{{ 'latest' if ubdiag_upgrade | default(false) or not ubdiag_installed.stat.exists else 'present' }}"
        update_cache: true
      when: not (ansible_check_mode and ubdiag_source is changed)

- name: Install from a yum repository
  when: not is_deb
  block:
    - name: Add the repository to dnf
      ansible.builtin.yum_repository:
        name: ubdiag
        description: ubdiag
        baseurl: "{{ ubdiag_repository_url }}"
        gpgcheck: "{{ ubdiag_repository_key_url | length > 0 }}"
        gpgkey: "{{ ubdiag_repository_key_url or omit }}"
      register: ubdiag_source

    - name: Install with dnf
      ansible.builtin.dnf:
        name: "{{ ubdiag_packages }}"
        state: "{{ 'latest' if ubdiag_upgrade | default(false) or not ubdiag_installed.stat.exists else 'present' }}"
        update_cache: true
      when: not (ansible_check_mode and ubdiag_source is changed)
