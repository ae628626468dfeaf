---
# Where the packages come from: a folder on the control node, or a repository. 'make packages' makes a folder that is both.
ubdiag_package_dir: ""
ubdiag_repository_url: ""
# The URL of the repository's ASCII-armoured signing key. An unsigned repository must be allowed by name.
ubdiag_repository_key_url: ""
ubdiag_repository_allow_unsigned: false
# Add ubdiag-devel on hosts that build programs.
ubdiag_packages: [ubdiag]
# Chooses among several versions in ubdiag_package_dir.
ubdiag_version: "*"

ubdiag_port: 7420
# What agents and operators dial. A coordinator keeps it for good.
ubdiag_address: "{{ ansible_host | default(inventory_hostname) }}"
# Further keys of coordinator.toml and agent.toml, such as history-bytes.
ubdiag_coordinator_settings: {}
ubdiag_agent_settings: {}

# A node's labels are these, and those of its inventory variables that ubdiag_label_vars names.
ubdiag_labels: {}
ubdiag_label_vars: [rack, zone, role]

ubdiag_operator_user: "{{ ansible_user | default(lookup('ansible.builtin.env', 'USER'), true) | default('root', true) }}"
ubdiag_operator_role: admin

# Lets the first run make the cluster while some coordinators are out of reach.
ubdiag_is_new: false
ubdiag_token_ttl: 10m
# How long a daemon may take to come up and report.
ubdiag_patience_seconds: 60
# Whether removal also deletes the stored history.
ubdiag_purge: false
