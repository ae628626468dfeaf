# For Prometheus's rule_files. They take the coordinators of one cluster to be one job, whose name begins with ubdiag.
groups:
  - name: ubdiag
    interval: 15s
    rules:
      # Every coordinator has all calls, so queries take them from one: the one that hears most nodes, else the leader.
      - record: job:ubdiag_chosen_coordinator:info
        expr: topk by (job) (1, ubdiag_nodes_connected * 2 + ubdiag_coordinator_is_leader) * 0 + 1

      - alert: UbdiagNodeSilent
        expr: min without (instance) (ubdiag_node_silent_seconds) > 60
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "No coordinator has heard from {{ $labels.node }} for {{ $value | humanizeDuration }}."
          description: "See to its agent, or retire it with 'ubdiag cluster remove'."

      - alert: UbdiagQuorumLost
        expr: max by (job) (ubdiag_coordinator_has_quorum) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The coordinators have no quorum.
          description: Reports still work, but nothing can enrol or change.

      - alert: UbdiagCoordinatorDown
        expr: up{job=~"ubdiag.*"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The coordinator {{ $labels.instance }} does not answer."

      # Certificates last 7 days, and are renewed when half of that is left.
      - alert: UbdiagCertificateExpiring
        expr: max without (instance) (ubdiag_node_certificate_expiry_timestamp_seconds) - time() < 2 * 86400
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The certificate of {{ $labels.node }} has not been renewed."
          description: It is renewed when the agent next reaches a coordinator.

      - alert: UbdiagCoordinatorInTrouble
        expr: ubdiag_coordinator_problems > 0 or ubdiag_coordinator_lag_seconds > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The coordinator {{ $labels.instance }} is behind, or has trouble with its disk."
          description: "'ubdiag cluster status' says more."

      - alert: UbdiagSeriesLimitReached
        expr: ubdiag_metrics_series >= ubdiag_metrics_series_limit
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "New points are counted under (other) on {{ $labels.instance }}."
          description: Raise --metrics-series.
