---
- name: Remove ubdiag
  hosts: ubdiag_coordinators:ubdiag_agents:ubdiag_operators
  become: true
  gather_facts: false
  roles: [removal]
