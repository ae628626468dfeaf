---
# Opens or closes the port in whichever of the two is active.
- name: Read the firewall's rules
  ansible.builtin.command:
    cmd: "{{ item }}"
  loop:
    - ufw status
    - firewall-cmd --permanent --list-ports
  environment: {LC_ALL: C}
  register: ubdiag_firewalls
  changed_when: false
  failed_when: false
  check_mode: false

- name: Change the port in ufw
  ansible.builtin.command:
    cmd: ufw {{ '' if is_open else 'delete' }} allow {{ ubdiag_port }}/udp
  vars:
    rules: "{{ ubdiag_firewalls.results[0].stdout | default('') }}"
  when: "'Status: active' in rules and ((ubdiag_port ~ '/udp') in rules.split()) != is_open"
  changed_when: true

- name: Change the port in firewalld
  ansible.builtin.command:
    cmd: firewall-cmd {{ item }} --{{ 'add' if is_open else 'remove' }}-port={{ ubdiag_port }}/udp
  loop: [--quiet, --permanent]
  vars:
    listed: "{{ ubdiag_firewalls.results[1] }}"
  when: listed.rc == 0 and ((ubdiag_port ~ '/udp') in listed.stdout.split()) != is_open
  changed_when: true
