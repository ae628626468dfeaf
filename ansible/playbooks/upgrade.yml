---
# The first host that does not come back healthy ends the run.
- name: Upgrade the coordinators, one at a time
  hosts: ubdiag_coordinators
  become: true
  gather_facts: false
  serial: 1
  any_errors_fatal: true
  vars: {ubdiag_upgrade: true}
  roles:
    - package
    - coordinator
    - {role: agent, when: "'ubdiag_agents' in group_names"}

- name: Upgrade the agents, one and then a batch at a time
  hosts: ubdiag_agents:!ubdiag_coordinators
  become: true
  gather_facts: false
  serial: [1, "{{ ubdiag_batch | default(1) }}"]
  any_errors_fatal: true
  vars: {ubdiag_upgrade: true}
  roles: [package, agent]

- name: Upgrade the operators
  hosts: ubdiag_operators:!ubdiag_coordinators:!ubdiag_agents
  become: true
  gather_facts: false
  vars: {ubdiag_upgrade: true}
  roles: [package, operator]
