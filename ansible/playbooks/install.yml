---
- name: Install the packages
  hosts: ubdiag_coordinators:ubdiag_agents:ubdiag_operators
  become: true
  gather_facts: false
  roles: [package]

- name: Set up the coordinators
  hosts: ubdiag_coordinators
  become: true
  gather_facts: false
  roles: [coordinator]

- name: Set up the agents
  hosts: ubdiag_agents
  become: true
  gather_facts: false
  roles: [agent]

- name: Set up the operators
  hosts: ubdiag_operators
  become: true
  gather_facts: false
  roles: [operator]
