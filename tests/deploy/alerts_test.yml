# In each case something is at fault beside something sound, and only the first may alert.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a replica goes down
    interval: 1m
    input_series:
      - {series: 'up{job="embserve", instance="a"}', values: 1x4 0x9}
      - {series: 'up{job="embserve", instance="b"}', values: 1x14}
    alert_rule_test:
      - {alertname: EmbserveDown, eval_time: 9m}
      - alertname: EmbserveDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: embserve, instance: a}
            exp_annotations: {summary: "a is down, or refuses the scrape."}
      - alertname: EmbserveDown
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: critical, job: embserve}
            exp_annotations: {summary: "Every replica is down, or refuses the scrape."}

  - name: one replica can't serve a model, and another takes half an hour to load
    interval: 1m
    input_series:
      - {series: 'up{job="embserve", instance="b"}', values: 0 0 0 0 1x26}
      - {series: 'embserve_ready{instance="a"}', values: 0x30}
      - {series: 'embserve_loading{instance="a"}', values: 1 0x29}
      - {series: 'embserve_ready{instance="b"}', values: _x4 0x26}
      - {series: 'embserve_loading{instance="b"}', values: _x4 1x26}
    alert_rule_test:
      - {alertname: EmbserveDown, eval_time: 3m}
      - {alertname: EmbserveDown, eval_time: 30m}
      - alertname: EmbserveNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a is not ready. /v2/health/ready says why.}

  - name: failures and shedding are told apart, and callers' faults are neither
    interval: 1m
    input_series:
      - {series: 'embserve_requests_total{model="failing", status="200"}', values: 0+90x20}
      - {series: 'embserve_requests_total{model="failing", status="504"}', values: 0+10x20}
      - {series: 'embserve_requests_total{model="full", status="200"}', values: 0+75x20}
      - {series: 'embserve_requests_total{model="full", status="503"}', values: 0+25x20}
      - {series: 'embserve_requests_total{model="sound", status="200"}', values: 0+999x20}
      - {series: 'embserve_requests_total{model="sound", status="400"}', values: 0+999x20}
      - {series: 'embserve_requests_total{model="sound", status="500"}', values: 0+1x20}
    alert_rule_test:
      - alertname: EmbserveFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: failing}
            exp_annotations: {summary: 10% of requests to failing fail or time out. See /v2/traces.}
      - alertname: EmbserveShedding
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: full}
            exp_annotations:
              summary: 25% of requests to full get a 503. Add replicas, or see /v2/repository/index.

  - name: one replica's model keeps failing, and another's fails for three minutes
    interval: 1m
    input_series:
      - {series: 'embserve_model_ready{instance="a", model="m", version="2"}', values: 1x4 0x10}
      - {series: 'embserve_model_ready{instance="a", model="n", version="1"}', values: 1x15}
      - {series: 'embserve_model_ready{instance="b", model="m", version="2"}', values: 1x4 0x2 1x7}
    alert_rule_test:
      - {alertname: EmbserveModelNotReady, eval_time: 7m}
      - alertname: EmbserveModelNotReady
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, version: "2"}
            exp_annotations:
              summary: m doesn't load on a, or all its batches fail. The log says why.

  - name: bad requests and callers that leave are told apart, and a few of either are ignored
    interval: 1m
    input_series:
      - {series: 'embserve_requests_total{model="misused", status="200"}', values: 0+800x30}
      - {series: 'embserve_requests_total{model="misused", status="400"}', values: 0+150x30}
      - {series: 'embserve_requests_total{model="misused", status="413"}', values: 0+50x30}
      - {series: 'embserve_requests_total{model="left", status="200"}', values: 0+700x30}
      - {series: 'embserve_requests_total{model="left", status="499"}', values: 0+300x30}
      - {series: 'embserve_requests_total{model="sound", status="200"}', values: 0+980x30}
      - {series: 'embserve_requests_total{model="sound", status="400"}', values: 0+10x30}
      - {series: 'embserve_requests_total{model="sound", status="499"}', values: 0+10x30}
      - {series: 'embserve_requests_total{model="idle", status="400"}', values: 0+1x30}
      - {series: 'embserve_requests_total{model="idle", status="499"}', values: 0+1x30}
      - {series: 'embserve_requests_total{status="404"}', values: 0+30x30}
      - {series: 'embserve_requests_total{status="499"}', values: 0+300x30}
    alert_rule_test:
      - {alertname: EmbserveBadRequests, eval_time: 10m}
      - {alertname: EmbserveCallersLeaving, eval_time: 10m}
      - {alertname: EmbserveUnroutedRequests, eval_time: 25m}
      - alertname: EmbserveBadRequests
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: misused}
            exp_annotations: {summary: 20% of requests to misused get a 4xx. See /v2/traces.}
      - alertname: EmbserveCallersLeaving
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: left}
            exp_annotations:
              summary: Callers abandon 30% of requests to left. Compare their timeouts with the latency.

  - name: an idle server gets a few wrong tokens, and later a quarter of its callers have one
    interval: 1m
    input_series:
      - {series: 'embserve_requests_total{model="m", status="200"}', values: 0x29 0+750x30}
      - {series: 'embserve_requests_total{status="401"}', values: 0+1x29 30+250x30}
    alert_rule_test:
      - {alertname: EmbserveUnroutedRequests, eval_time: 29m}
      - {alertname: EmbserveBadRequests, eval_time: 55m}
      - alertname: EmbserveUnroutedRequests
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 25% of requests get a 4xx before they reach a model. Check the callers' tokens and model names.

  - name: HTTP workers exit three times on one replica, twice on another, and long ago on a third
    interval: 1m
    input_series:
      - {series: 'embserve_http_worker_restarts_total{instance="a"}', values: 0x14 1x9 2x9 3x40}
      - {series: 'embserve_http_worker_restarts_total{instance="b"}', values: 0x14 1x9 2x50}
      - {series: 'embserve_http_worker_restarts_total{instance="c"}', values: 9x19 0x55}
    alert_rule_test:
      - {alertname: EmbserveHttpWorkersRestarting, eval_time: 30m}
      - alertname: EmbserveHttpWorkersRestarting
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The HTTP workers of a keep exiting. Its log says how they ended.}
      - {alertname: EmbserveHttpWorkersRestarting, eval_time: 70m}

  - name: a replica is over its capacity
    interval: 1m
    input_series:
      - {series: 'embserve_request_duration_seconds_bucket{model="slow", stage="total", le="0.1"}', values: 0+90x20}
      - {series: 'embserve_request_duration_seconds_bucket{model="slow", stage="total", le="1"}', values: 0+100x20}
      - {series: 'embserve_request_duration_seconds_bucket{model="slow", stage="total", le="+Inf"}', values: 0+100x20}
      - {series: 'embserve_request_duration_seconds_bucket{model="fast", stage="total", le="0.1"}', values: 0+100x20}
      - {series: 'embserve_request_duration_seconds_bucket{model="fast", stage="total", le="+Inf"}', values: 0+100x20}
      - {series: 'embserve_event_loop_busy_seconds_total{instance="a"}', values: 0+58x20}
      - {series: 'embserve_event_loop_busy_seconds_total{instance="b"}', values: 0+30x20}
      - {series: 'embserve_log_dropped_records_total{instance="a"}', values: 0+5x20}
      - {series: 'embserve_log_dropped_records_total{instance="b"}', values: 7x20}
    alert_rule_test:
      - alertname: EmbserveSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: The p99 of slow is over 100 ms. The dashboard shows which stage.}
      - alertname: EmbserveEventLoopFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The HTTP workers of a are saturated. Add replicas, or raise --http-workers if cores are idle.
      - alertname: EmbserveLogDropping
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a is losing log records. Its stderr is read too slowly.}

  - name: both replicas refuse a version, and then one takes it
    interval: 1m
    input_series:
      - {series: 'embserve_model_load_failures_total{instance="a", model="m"}', values: _x70 1x30}
      - {series: 'embserve_model_load_failures_total{instance="b", model="m"}', values: _x70 1x30}
      - {series: 'embserve_model_age_seconds{instance="a", model="m", version="1"}', values: 0+60x100}
      - {series: 'embserve_model_age_seconds{instance="b", model="m", version="1"}', values: 0+60x71 stale}
      - {series: 'embserve_model_age_seconds{instance="b", model="m", version="2"}', values: _x72 0+60x28}
    alert_rule_test:
      - {alertname: EmbserveVersionsDiffer, eval_time: 80m}
      - alertname: EmbserveVersionRefused
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m}
            exp_annotations: {summary: a refused a version of m. /v2/repository/index says why.}
      - alertname: EmbserveVersionsDiffer
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "1"}
            exp_annotations: {summary: Only some replicas serve version 1 of m.}
          - exp_labels: {severity: warning, model: m, version: "2"}
            exp_annotations: {summary: Only some replicas serve version 2 of m.}

  - name: one replica stops applying updates, and another is only a minute late
    interval: 1m
    input_series:
      - {series: 'embserve_last_update{instance="a", model="m", version="1"}', values: 10+10x20}
      - {series: 'embserve_last_update{instance="b", model="m", version="1"}', values: 0+10x20}
      - {series: 'embserve_last_update{instance="c", model="m", version="1"}', values: 10x20}
    alert_rule_test:
      - alertname: EmbserveUpdatesBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: c, model: m, version: "1"}
            exp_annotations: {summary: c lacks row updates of m that another replica had five minutes ago.}

  - name: one replica keeps an old catalog, and another is only a minute late
    interval: 1m
    input_series:
      - {series: 'embserve_last_item_update{instance="a", model="m", version="2"}', values: 10+10x20}
      - {series: 'embserve_last_item_update{instance="b", model="m", version="2"}', values: 0+10x20}
      - {series: 'embserve_last_item_update{instance="c", model="m", version="1"}', values: 10x20}
    alert_rule_test:
      - alertname: EmbserveItemsBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: c, model: m, version: "1"}
            exp_annotations: {summary: c lacks item updates of m that another replica had five minutes ago.}

  - name: one model's updates are at fault, and another's were, briefly or long ago
    interval: 1m
    input_series:
      - {series: 'embserve_updates_stalled{model="m"}', values: 1x20}
      - {series: 'embserve_updates_stalled{model="n"}', values: 0x18 1 1}
      - {series: 'embserve_updates_rejected_total{model="m"}', values: 0x14 1x5}
      - {series: 'embserve_updates_rejected_total{model="n"}', values: 1x20}
    alert_rule_test:
      - alertname: EmbserveUpdatesStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: A missing or unreadable update of m holds back the later ones.}
      - alertname: EmbserveUpdateRejected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations: {summary: An update of m was passed over. The log says what was wrong in it.}

  - name: one trainer stops, one goes on, and a third model was once mended by hand
    interval: 1m
    input_series:
      - {series: 'embserve_last_update{model="stopped"}', values: 500x70}
      - {series: 'embserve_last_update_age_seconds{model="stopped"}', values: 0+60x70}
      - {series: 'embserve_last_update{model="running"}', values: 500+6x70}
      - {series: 'embserve_last_update_age_seconds{model="running"}', values: 5x70}
      - {series: 'embserve_last_update{model="mended"}', values: 2x70}
      - {series: 'embserve_last_update_age_seconds{model="mended"}', values: 0+60x70}
    alert_rule_test:
      - {alertname: EmbserveTrainerStopped, eval_time: 60m}
      - alertname: EmbserveTrainerStopped
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, model: stopped}
            exp_annotations: {summary: No update of stopped has been written for an hour. Check its trainer.}

  - name: a model has drifted from its traffic
    interval: 1m
    input_series:
      - {series: 'embserve_model_age_seconds{model="old"}', values: 200000+60x60}
      - {series: 'embserve_model_age_seconds{model="new"}', values: 0+60x60}
      - {series: 'embserve_model_age_seconds{model="pushed"}', values: 200000+60x60}
      - {series: 'embserve_last_update_age_seconds{model="pushed"}', values: 5x60}
      - {series: 'embserve_ids_total{model="old", table="item"}', values: 0+100x60}
      - {series: 'embserve_ids_total{model="old", table="user"}', values: 0+100x60}
      - {series: 'embserve_unknown_ids_total{model="old", table="item"}', values: 0+20x60}
      - {series: 'embserve_unknown_ids_total{model="old", table="user"}', values: 0+1x60}
      - {series: 'embserve_quality_calibration{model="old", span="window"}', values: 0.7x60}
      - {series: 'embserve_quality_calibration{model="new", span="window"}', values: 1.1x60}
      - {series: 'embserve_quality_calibration{model="seldom", span="window"}', values: 3x60}
      - {series: 'embserve_quality_labels_total{model="old"}', values: 0+1000x60}
      - {series: 'embserve_quality_labels_total{model="new"}', values: 0+1000x60}
      - {series: 'embserve_quality_labels_total{model="seldom"}', values: 0+1x60}
    alert_rule_test:
      - alertname: EmbserveModelStale
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, model: old}
            exp_annotations: {summary: "The served old last changed over two days ago. Check training, and pins."}
      - alertname: EmbserveUnknownIds
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, model: old, table: item}
            exp_annotations: {summary: Callers send many ids that the table item of old lacks.}
      - alertname: EmbserveMiscalibrated
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, model: old}
            exp_annotations: {summary: The clicks that old predicts and those observed differ by over a quarter.}

  - name: an arm fails, the log drops requests, and feedback is refused
    interval: 1m
    input_series:
      - {series: 'embserve_split_arm_failed{instance="a", model="m", version="1"}', values: 0x20}
      - {series: 'embserve_split_arm_failed{instance="a", model="m", version="2"}', values: 1x20}
      - {series: 'embserve_prediction_log_dropped_total{instance="a", reason="disk"}', values: 0x9 7x10}
      # These two dropped requests long ago, and b restarts.
      - {series: 'embserve_prediction_log_dropped_total{instance="a", reason="queue"}', values: 5x20}
      - {series: 'embserve_prediction_log_dropped_total{instance="b", reason="disk"}', values: 5x9 0x10}
      - {series: 'embserve_feedback_refused_total{instance="a"}', values: 0+3x20}
      - {series: 'embserve_feedback_refused_total{instance="b"}', values: 0x16 1x3}
    alert_rule_test:
      - alertname: EmbserveSplitArmFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: m, version: "2"}
            exp_annotations:
              summary: >-
                a can't load version 2 of m, so another version answers its share of the split.
                The status page says why.
      - alertname: EmbservePredictionLogDropping
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: disk}
            exp_annotations:
              summary: >-
                The prediction log of a is losing requests at its disk. Check the disk, or lower
                --log-sample.
      - alertname: EmbserveFeedbackRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a keeps refusing feedback. Check the prediction log's disk.

  - name: shares jump after an hour, beside a small move, thin traffic and a new version
    interval: 1m
    input_series:
      - {series: 'embserve_requests_total{model="m", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_values_total{model="m", input="user", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="m", input="user", kind="unknown"}', values: 0+20x60 1600+400x29}
      - {series: 'embserve_input_values_total{model="m", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="m", input="d", column="0", kind="zero"}', values: 0+10x60 1600+1000x29}
      - {series: 'embserve_input_values_total{model="m", input="d", column="0", kind="clipped"}', values: 0+10x60 660+60x29}
      - {series: 'embserve_requests_total{model="few-requests", status="200"}', values: 0+10x90}
      - {series: 'embserve_input_values_total{model="few-requests", input="user", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="few-requests", input="user", kind="unknown"}', values: 0+20x60 1600+400x29}
      - {series: 'embserve_requests_total{model="few-values", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_values_total{model="few-values", input="user", kind="all"}', values: 0+10x90}
      - {series: 'embserve_input_values_total{model="few-values", input="user", kind="unknown"}', values: 0+0x60 10+10x29}
      - {series: 'embserve_requests_total{model="new", version="1", status="200"}', values: 0+600x60}
      - {series: 'embserve_input_values_total{model="new", version="1", input="user", kind="all"}', values: 0+1000x60}
      - {series: 'embserve_input_values_total{model="new", version="1", input="user", kind="unknown"}', values: 0+400x60}
      - {series: 'embserve_requests_total{model="new", version="2", status="200"}', values: _x60 0+600x30}
      - {series: 'embserve_input_values_total{model="new", version="2", input="user", kind="all"}', values: _x60 0+1000x30}
      - {series: 'embserve_input_values_total{model="new", version="2", input="user", kind="unknown"}', values: _x60 0+20x30}
    alert_rule_test:
      - {alertname: EmbserveInputShareChanged, eval_time: 60m}
      - {alertname: EmbserveInputShareChanged, eval_time: 68m}
      - alertname: EmbserveInputShareChanged
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, input: user, kind: unknown}
            exp_annotations:
              summary: The share of unknown values in user of m has moved to 40%. Check its callers.
          - exp_labels: {severity: warning, model: m, input: d, column: "0", kind: zero}
            exp_annotations:
              summary: The share of zero values in d[0] of m has moved to 100%. Check its callers.
      - alertname: EmbserveInputShareChanged
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, input: user, kind: unknown}
            exp_annotations:
              summary: The share of unknown values in user of m has moved to 40%. Check its callers.
          - exp_labels: {severity: warning, model: m, input: d, column: "0", kind: zero}
            exp_annotations:
              summary: The share of zero values in d[0] of m has moved to 100%. Check its callers.

  - name: means become zero and a thousand times too large, beside means that are sound
    interval: 1m
    input_series:
      - {series: 'embserve_requests_total{model="zeros", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_sum{model="zeros", input="d", column="0"}', values: 0-5000x60 -300000+0x29}
      - {series: 'embserve_input_values_total{model="zeros", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="zeros", input="d", column="0", kind="missing"}', values: 0x90}
      - {series: 'embserve_requests_total{model="large", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_sum{model="large", input="d", column="0"}', values: 0+500x60 530000+500000x29}
      - {series: 'embserve_input_values_total{model="large", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="large", input="d", column="0", kind="missing"}', values: 0x90}
      - {series: 'embserve_requests_total{model="near-zero", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_sum{model="near-zero", input="d", column="0"}', values: 0+1x60 40-20x29}
      - {series: 'embserve_input_values_total{model="near-zero", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="near-zero", input="d", column="0", kind="missing"}', values: 0x90}
      - {series: 'embserve_requests_total{model="small-move", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_sum{model="small-move", input="d", column="0"}', values: 0+5000x60 306000+6000x29}
      - {series: 'embserve_input_values_total{model="small-move", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="small-move", input="d", column="0", kind="missing"}', values: 0x90}
      # This mean swings around zero, and then stays within its usual swings.
      - {series: 'embserve_requests_total{model="noisy", status="200"}', values: 0+600x90}
      - series: 'embserve_input_sum{model="noisy", input="d", column="0"}'
        values: 0x4 9000x4 2000x4 -8000x4 3000x4 -4000x4 7000x4 -1000x4 -9000x4 2000x4 8000x4 -3000x4 -2000x4 -1000+3000x25
      - {series: 'embserve_input_values_total{model="noisy", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="noisy", input="d", column="0", kind="missing"}', values: 0x90}
      # Most values go missing, but those that are sent keep their mean.
      - {series: 'embserve_requests_total{model="missing", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_sum{model="missing", input="d", column="0"}', values: 0+5000x60 301000+1000x29}
      - {series: 'embserve_input_values_total{model="missing", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="missing", input="d", column="0", kind="missing"}', values: 0+0x60 800+800x29}
      - {series: 'embserve_requests_total{model="thin", status="200"}', values: 0+10x90}
      - {series: 'embserve_input_sum{model="thin", input="d", column="0"}', values: 0+500x60 530000+500000x29}
      - {series: 'embserve_input_values_total{model="thin", input="d", column="0", kind="all"}', values: 0+1000x90}
      - {series: 'embserve_input_values_total{model="thin", input="d", column="0", kind="missing"}', values: 0x90}
    alert_rule_test:
      - {alertname: EmbserveInputMeanChanged, eval_time: 60m}
      - alertname: EmbserveInputMeanChanged
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, model: zeros, input: d, column: "0", kind: mean}
            exp_annotations:
              summary: The mean of d[0] of zeros has moved to 0. Check its callers' units.
          - exp_labels: {severity: warning, model: large, input: d, column: "0", kind: mean}
            exp_annotations:
              summary: The mean of d[0] of large has moved to 500. Check its callers' units.

  - name: a replica whose values used to be larger restarts, and the mean holds
    interval: 1m
    input_series:
      - {series: 'embserve_requests_total{model="m", status="200"}', values: 0+600x90}
      - {series: 'embserve_input_sum{model="m", instance="a", input="d", column="0"}', values: 900000+5000x60 0+5000x20}
      - {series: 'embserve_input_values_total{model="m", instance="a", input="d", column="0", kind="all"}', values: 0+1000x60 0+1000x20}
      - {series: 'embserve_input_values_total{model="m", instance="a", input="d", column="0", kind="missing"}', values: 0x90}
      - {series: 'embserve_input_sum{model="m", instance="b", input="d", column="0"}', values: 0+500000x90}
      - {series: 'embserve_input_values_total{model="m", instance="b", input="d", column="0", kind="all"}', values: 0+100000x90}
      - {series: 'embserve_input_values_total{model="m", instance="b", input="d", column="0", kind="missing"}', values: 0x90}
    alert_rule_test:
      - {alertname: EmbserveInputMeanChanged, eval_time: 76m}
    promql_expr_test:
      - expr: embserve:level:5m{kind="mean"}
        eval_time: 62m
        exp_samples: [{labels: 'embserve:level:5m{model="m", input="d", column="0", kind="mean"}', value: 5}]

  - name: the mean score halves, beside a small move, a restart, thin traffic and a new version
    interval: 1m
    input_series:
      - {series: 'embserve_requests_total{model="m", version="1", status="200"}', values: 0+600x90}
      - {series: 'embserve_score_sum{model="m", version="1"}', values: 0+40x60 2420+20x29}
      - {series: 'embserve_score_count{model="m", version="1"}', values: 0+1000x90}
      - {series: 'embserve_requests_total{model="small", status="200"}', values: 0+600x90}
      - {series: 'embserve_score_sum{model="small"}', values: 0+40x60 2444+44x29}
      - {series: 'embserve_score_count{model="small"}', values: 0+1000x90}
      - {series: 'embserve_requests_total{model="restarts", status="200"}', values: 0+600x90}
      - {series: 'embserve_score_sum{model="restarts"}', values: 0+40x60 0+40x29}
      - {series: 'embserve_score_count{model="restarts"}', values: 0+1000x60 0+1000x29}
      - {series: 'embserve_requests_total{model="thin", status="200"}', values: 0+10x90}
      - {series: 'embserve_score_sum{model="thin"}', values: 0+40x60 2420+20x29}
      - {series: 'embserve_score_count{model="thin"}', values: 0+1000x90}
      - {series: 'embserve_requests_total{model="new", version="1", status="200"}', values: 0+600x60}
      - {series: 'embserve_score_sum{model="new", version="1"}', values: 0+40x60}
      - {series: 'embserve_score_count{model="new", version="1"}', values: 0+1000x60}
      - {series: 'embserve_requests_total{model="new", version="2", status="200"}', values: _x60 0+600x30}
      - {series: 'embserve_score_sum{model="new", version="2"}', values: _x60 0+20x30}
      - {series: 'embserve_score_count{model="new", version="2"}', values: _x60 0+1000x30}
      # This version's first minutes are too few to be its usual level.
      - {series: 'embserve_requests_total{model="young", status="200"}', values: _x50 0+600x40}
      - {series: 'embserve_score_sum{model="young"}', values: _x50 0+40x14 580+20x25}
      - {series: 'embserve_score_count{model="young"}', values: _x50 0+1000x40}
    alert_rule_test:
      - {alertname: EmbserveScoreChanged, eval_time: 60m}
      - alertname: EmbserveScoreChanged
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, version: "1", kind: score}
            exp_annotations:
              summary: The mean score of version 1 of m has moved to 0.02. Check its inputs and updates.
