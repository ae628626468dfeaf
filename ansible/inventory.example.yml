---
all:
  vars:
    ubdiag_package_dir: "{{ inventory_dir }}/../build/packages"
    ubdiag_label_vars: [rack]
  children:
    ubdiag_coordinators:
      hosts:
        head-1: {ansible_host: 192.0.2.1}
        head-2: {ansible_host: 192.0.2.2}
        head-3: {ansible_host: 192.0.2.3}
    ubdiag_agents:
      vars:
        ubdiag_labels: {service: store}
      hosts:
        store-1: {ansible_host: 192.0.2.11, rack: r1}
        store-2: {ansible_host: 192.0.2.12, rack: r1}
        store-3: {ansible_host: 192.0.2.13, rack: r2}
    ubdiag_operators:
      hosts:
        head-1:
