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

  - name: embserve-experiments
    rules:
      - alert: EmbserveSplitArmFailed
        expr: embserve_split_arm_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} can't load version {{ $labels.version }} of {{ $labels.model }},
            so another version answers its share of the split. The status page says why.

      - alert: EmbservePredictionLogDropping
        expr: increase(embserve_prediction_log_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The prediction log of {{ $labels.instance }} is losing requests at its {{ $labels.reason }}.
            Check the disk, or lower --log-sample.

      # Callers send refused feedback again, so a single refusal doesn't fire this.
      - alert: EmbserveFeedbackRefused
        expr: rate(embserve_feedback_refused_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing feedback. Check the prediction log's disk."

  # A level is a figure that should hold steady: a share of an input's values, the mean of a dense
  # column, or the mean score. Each version is compared only with its own past, because a new version
  # may have other vocabularies, bounds and scores.
  - name: embserve-drift
    interval: 1m
    rules:
      # The rows of one request are alike, so a level needs many requests as well as many values.
      - record: embserve:busy_version:5m
        expr: sum by (model, version) (increase(embserve_requests_total{status="200"}[5m])) > 250

      - record: embserve:level:5m
        expr: >
          sum by (model, version, input, column, kind) (increase(embserve_input_values_total{kind!="all"}[5m]))
          / ignoring (kind) group_left ()
          (sum by (model, version, input, column) (increase(embserve_input_values_total{kind="all"}[5m])) > 200)
          and on (model, version) embserve:busy_version:5m

      # The sum is a gauge, because values can be negative. `delta` would take a restart for a fall,
      # so a replica is left out while its count of values shows a reset.
      - record: embserve:level:5m
        labels: {kind: mean}
        expr: >
          sum by (model, version, input, column) (
            delta(embserve_input_sum[5m])
            and ignoring (kind) resets(embserve_input_values_total{kind="all"}[5m]) == 0
          ) / (
            sum by (model, version, input, column) (
              delta(embserve_input_values_total{kind="all"}[5m])
              - ignoring (kind) delta(embserve_input_values_total{kind="missing"}[5m])
              and ignoring (kind) resets(embserve_input_values_total{kind="all"}[5m]) == 0
            ) > 200
          )
          and on (model, version) embserve:busy_version:5m

      - record: embserve:level:5m
        labels: {kind: score}
        expr: >
          sum by (model, version) (increase(embserve_score_sum[5m]))
          / (sum by (model, version) (increase(embserve_score_count[5m])) > 200)
          and embserve:busy_version:5m

      # The usual level is the median of up to six hours, and needs 15 minutes of them.
      - record: embserve:level:usual
        expr: >
          quantile_over_time(0.5, embserve:level:5m[6h] offset 15m)
          and count_over_time(embserve:level:5m[6h] offset 15m) >= 15

      # A shift counts only if it exceeds three interquartile ranges, which noise seldom does. It
      # doesn't count if the level was about the same a week ago, as it is for the hour of the day.
      - record: embserve:level:shift
        expr: >
          abs(embserve:level:5m - embserve:level:usual)
          > 3 * (
            quantile_over_time(0.75, embserve:level:5m[6h] offset 15m)
            - quantile_over_time(0.25, embserve:level:5m[6h] offset 15m)
          )
          unless
          abs(embserve:level:5m - ignoring (version) group_left avg without (version) (embserve:level:5m offset 1w))
          < abs(embserve:level:5m - embserve:level:usual) / 4

      - alert: EmbserveInputShareChanged
        expr: embserve:level:5m{kind!~"mean|score"} and embserve:level:shift > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The share of {{ $labels.kind }} values in {{ $labels.input }}{{ with $labels.column }}[{{ . }}]{{ end }}
            of {{ $labels.model }} has moved to {{ $value | humanizePercentage }}. Check its callers.

      # Any change is a large part of a mean near zero, so the shift must also exceed 0.1.
      - alert: EmbserveInputMeanChanged
        expr: embserve:level:5m{kind="mean"} and embserve:level:shift > 0.1 > abs(embserve:level:usual) / 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The mean of {{ $labels.input }}{{ with $labels.column }}[{{ . }}]{{ end }}
            of {{ $labels.model }} has moved to {{ $value | humanize }}. Check its callers' units.

      - alert: EmbserveScoreChanged
        expr: embserve:level:5m{kind="score"} and embserve:level:shift > embserve:level:usual / 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The mean score of version {{ $labels.version }} of {{ $labels.model }} has moved to
            {{ $value | printf "%.3g" }}. Check its inputs and updates.
