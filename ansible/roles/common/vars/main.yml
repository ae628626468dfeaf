---
# Each coordinator's own, for root.
ubdiag_admin_file: /var/lib/ubdiag/admin.toml
ubdiag_cluster: /usr/bin/ubdiag cluster --cluster {{ ubdiag_admin_file }}
ubdiag_advertised: "{{ ('[%s]' if ':' in ubdiag_address else '%s') | format(ubdiag_address) }}:{{ ubdiag_port }}"
ubdiag_tries: "{{ (ubdiag_patience_seconds | int) // 2 }}"
