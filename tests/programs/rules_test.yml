# For `promtool test rules`: each alert is quiet while one coordinator is well, and fires when none is.
rule_files: [../../packaging/prometheus-rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'ubdiag_node_silent_seconds{job="ubdiag",instance="a",node="n1"}', values: 0+60x30 }
      - { series: 'ubdiag_node_silent_seconds{job="ubdiag",instance="b",node="n1"}', values: 1x10 60+60x20 }
      - { series: 'ubdiag_coordinator_has_quorum{job="ubdiag",instance="a"}', values: 0x30 }
      - { series: 'ubdiag_coordinator_has_quorum{job="ubdiag",instance="b"}', values: 1x10 0x20 }
      - { series: 'ubdiag_node_certificate_expiry_timestamp_seconds{job="ubdiag",instance="a",node="n1"}', values: 173400x30 }
      - { series: 'ubdiag_node_certificate_expiry_timestamp_seconds{job="ubdiag",instance="a",node="n2"}', values: 604800x30 }
    promql_expr_test:
      - { eval_time: 9m, expr: 'ALERTS', exp_samples: [] }
      - eval_time: 25m
        expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="UbdiagNodeSilent",node="n1"}', value: 1 }
          - { labels: '{alertname="UbdiagQuorumLost"}', value: 1 }
          - { labels: '{alertname="UbdiagCertificateExpiring",node="n1"}', value: 1 }
