# Values for prometheus-adapter's Helm chart, which give the autoscaler its two loads. 1 is saturated.
rules:
  custom:
    - seriesQuery: embserve_event_loop_busy_seconds_total{namespace!="",pod!=""}
      name: {as: embserve_event_loop_load}
      resources: &by-pod
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (rate(embserve_event_loop_busy_seconds_total{<<.LabelMatchers>>}[1m]))
    # A pod's models share its batch workers, so their loads add up.
    - seriesQuery: embserve_worker_busy_seconds_total{namespace!="",pod!=""}
      name: {as: embserve_worker_load}
      resources: *by-pod
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(embserve_worker_busy_seconds_total{<<.LabelMatchers>>}[1m])
        / embserve_workers{<<.LabelMatchers>>})
