# This case lasts a week, so it has a file of its own, in which the rules run less often.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 20m

tests:
  - name: two means jump, and one of them did the same a week ago under an older version
    interval: 20m
    input_series:
      - {series: 'embserve:level:5m{model="weekly", version="1", input="d", column="0", kind="mean"}', values: 0x18 1x2}
      - {series: 'embserve:level:5m{model="weekly", version="2", input="d", column="0", kind="mean"}', values: _x504 0x18 1x2}
      - {series: 'embserve:level:5m{model="once", version="1", input="d", column="0", kind="mean"}', values: 0x21}
      - {series: 'embserve:level:5m{model="once", version="2", input="d", column="0", kind="mean"}', values: _x504 0x18 1x2}
    alert_rule_test:
      - alertname: EmbserveInputMeanChanged
        eval_time: 7d400m
        exp_alerts:
          - exp_labels: {severity: warning, model: once, version: "2", input: d, column: "0", kind: mean}
            exp_annotations:
              summary: The mean of d[0] of once has moved to 1. Check its callers' units.
