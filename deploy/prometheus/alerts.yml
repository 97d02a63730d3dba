# The thresholds are starting points: set the latency and the age to what your service promises.
groups:
  - name: embserve-traffic
    rules:
      # A server answers scrapes while it loads. Before that, Ray may take four minutes to start shards.
      - alert: EmbserveDown
        expr: up{job="embserve"} == 0 or absent(up{job="embserve"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ or $labels.instance "Every replica" }} is down, or refuses the scrape.'

      - alert: EmbserveNotReady
        expr: embserve_ready == 0 unless embserve_loading == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} is not ready. /v2/health/ready says why.'

      # With --require, a replica stays ready while a model that the flag doesn't name fails.
      - alert: EmbserveModelNotReady
        expr: embserve_model_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.model }} doesn't load on {{ $labels.instance }}, or all its batches fail.
            The log says why.

      - alert: EmbserveFailing
        expr: >
          sum by (model) (rate(embserve_requests_total{status=~"5..", status!="503"}[5m]))
          / sum by (model) (rate(embserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail or time out.
            See /v2/traces.

      - alert: EmbserveShedding
        expr: >
          sum by (model) (rate(embserve_requests_total{status="503"}[5m]))
          / sum by (model) (rate(embserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ or $labels.model "unloaded models" }}
            get a 503. Add replicas, or see /v2/repository/index.

      # The next three alerts need over 0.1 such requests a second, so that a few mistakes by hand
      # on an idle server don't fire them.
      - alert: EmbserveBadRequests
        expr: >
          (sum by (model) (rate(embserve_requests_total{model!="", status=~"4..", status!="499"}[5m])) > 0.1)
          / sum by (model) (rate(embserve_requests_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.model }} get a 4xx.
            See /v2/traces.

      # A request with a wrong token or an unknown model is counted under model="". No such request
      # succeeds, so the share is taken of all requests.
      - alert: EmbserveUnroutedRequests
        expr: >
          (sum(rate(embserve_requests_total{model="", status=~"4..", status!="499"}[5m])) > 0.1)
          / sum(rate(embserve_requests_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests get a 4xx before they reach a model.
            Check the callers' tokens and model names.

      # A 499 is a caller that left, usually at its own timeout. EmbserveSlow can't see those
      # requests, because it measures only answered ones. Raise the share if callers hedge requests.
      - alert: EmbserveCallersLeaving
        expr: >
          (sum by (model) (rate(embserve_requests_total{model!="", status="499"}[5m])) > 0.1)
          / sum by (model) (rate(embserve_requests_total[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Callers abandon {{ $value | humanizePercentage }} of requests to {{ $labels.model }}.
            Compare their timeouts with the latency.

      - alert: EmbserveSlow
        expr: >
          histogram_quantile(0.99, sum by (model, le)
            (rate(embserve_request_duration_seconds_bucket{stage="total"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 of {{ $labels.model }} is over 100 ms. The dashboard shows which stage.

      - alert: EmbserveEventLoopFull
        expr: rate(embserve_event_loop_busy_seconds_total[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The HTTP workers of {{ $labels.instance }} are saturated. Add replicas, or raise
            --http-workers if cores are idle.

      # This means three restarts. `increase` extrapolates, so two restarts count as a little over 2.
      - alert: EmbserveHttpWorkersRestarting
        expr: increase(embserve_http_worker_restarts_total[30m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: The HTTP workers of {{ $labels.instance }} keep exiting. Its log says how they ended.

      - alert: EmbserveLogDropping
        expr: rate(embserve_log_dropped_records_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} is losing log records. Its stderr is read too slowly.'

  - name: embserve-models
    rules:
      # A counter is born at 1, which `increase` can't see. A version that was only half copied is
      # refused and then served, so a replica that has taken a new version meanwhile is let off.
      - alert: EmbserveVersionRefused
        expr: >
          (
            increase(embserve_model_load_failures_total[1h]) > 0
            or (embserve_model_load_failures_total > 0 unless embserve_model_load_failures_total offset 1h)
          )
          unless on (instance, model) (embserve_model_age_seconds unless embserve_model_age_seconds offset 1h)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} refused a version of {{ $labels.model }}.
            /v2/repository/index says why.

      - alert: EmbserveVersionsDiffer
        expr: >
          count by (model, version) (embserve_model_age_seconds)
          < on (model) group_left count by (model) (count by (model, instance) (embserve_model_age_seconds))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only some replicas serve version {{ $labels.version }} of {{ $labels.model }}.

      - alert: EmbserveUpdatesBehind
        expr: >
          embserve_last_update
          < on (model, version) group_left max by (model, version) (embserve_last_update offset 5m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} lacks row updates of {{ $labels.model }} that another replica had
            five minutes ago.

      # A catalog belongs to the model's name, so replicas are compared across versions.
      - alert: EmbserveItemsBehind
        expr: >
          embserve_last_item_update
          < on (model) group_left max by (model) (embserve_last_item_update offset 5m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} lacks item updates of {{ $labels.model }} that another replica had
            five minutes ago.

      - alert: EmbserveUpdatesStalled
        expr: embserve_updates_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A missing or unreadable update of {{ $labels.model }} holds back the later ones.

      - alert: EmbserveUpdateRejected
        expr: max by (model) (increase(embserve_updates_rejected_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An update of {{ $labels.model }} was passed over. The log says what was wrong in it.

      # A few updates by hand don't make a trainer. Set the hour to a few of your own intervals.
      - alert: EmbserveTrainerStopped
        expr: min by (model) (embserve_last_update_age_seconds unless embserve_last_update < 10) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No update of {{ $labels.model }} has been written for an hour. Check its trainer.

      - alert: EmbserveModelStale
        expr: >
          min by (model) (
            embserve_last_update_age_seconds{model!="demo"} or embserve_model_age_seconds{model!="demo"}
          ) > 2 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The served {{ $labels.model }} last changed over two days ago. Check training, and pins.

      - alert: EmbserveUnknownIds
        expr: >
          sum by (model, table) (rate(embserve_unknown_ids_total[15m]))
          / sum by (model, table) (rate(embserve_ids_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Callers send many ids that the table {{ $labels.table }} of {{ $labels.model }} lacks.

      - alert: EmbserveMiscalibrated
        expr: >
          exp(abs(ln(avg by (model) (embserve_quality_calibration{span="window"})))) > 1.25
          and sum by (model) (increase(embserve_quality_labels_total[1h])) > 10000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The clicks that {{ $labels.model }} predicts and those observed differ by over a quarter.
