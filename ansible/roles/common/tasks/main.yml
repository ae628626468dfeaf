---
- name: See whether ubdiag is installed
  ansible.builtin.stat:
    path: /usr/lib/systemd/system/ubdiag-agent.service
    get_checksum: false
  register: ubdiag_installed
