# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 5m

tests:
  - name: a failure names its GPU, or else its node
    interval: 5m
    input_series:
      - {series: 'gpuhc_gpu_health{node="a", gpu="3"}', values: 0 3 0}
      - {series: 'gpuhc_gpu_health{node="a", gpu="4"}', values: 1 2 0}
      - {series: 'gpuhc_node_health{node="a"}', values: 1 3 0}
      - {series: 'gpuhc_node_health{node="b"}', values: 0 3 0}
    alert_rule_test:
      - {alertname: GpuhcGpuFailure, eval_time: 0m}
      - alertname: GpuhcGpuFailure
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: a, gpu: "3", severity: warning}
            exp_annotations: {summary: GPU 3 on a has failed; see gpuhc status a --gpus}
      - alertname: GpuhcNodeFailure
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: b, severity: warning}
            exp_annotations: {summary: b has failed a check; see gpuhc status b}
      - {alertname: GpuhcGpuFailure, eval_time: 10m}

  - name: heat and slowness must last
    interval: 5m
    input_series:
      - {series: 'gpuhc_gpu_temperature_celsius{node="a", gpu="3"}', values: 88x3}
      - {series: 'gpuhc_gpu_temperature_celsius{node="a", gpu="4"}', values: 84x3}
      - {series: 'gpuhc_finding{node="a", gpu="3", code="hot", status="warning"}', values: 1x3}
      - {series: 'gpuhc_finding{node="a", gpu="4", code="slowdown", status="warning"}', values: 1x3}
    alert_rule_test:
      - {alertname: GpuhcGpuHot, eval_time: 0m}
      - alertname: GpuhcGpuHot
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: a, gpu: "3", severity: warning}
            exp_annotations: {summary: "GPU 3 on a is overheating, at 88 C; check its cooling"}
      - {alertname: GpuhcGpuSlow, eval_time: 10m}
      - alertname: GpuhcGpuSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, gpu: "4", code: slowdown, status: warning, severity: warning}
            exp_annotations: {summary: GPU 4 on a runs slowly; see gpuhc status a --gpus}

  - name: a person is called, but not to a paused node
    interval: 5m
    input_series:
      - {series: 'gpuhc_needs_person{node="a"}', values: 1x1}
      - {series: 'gpuhc_needs_person{node="b"}', values: 0x1}
      - {series: 'gpuhc_needs_person{node="paused"}', values: 1x1}
      - {series: 'gpuhc_paused{node="a"}', values: 0x1}
      - {series: 'gpuhc_paused{node="paused"}', values: 1x1}
    alert_rule_test:
      - alertname: GpuhcNodeNeedsPerson
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations: {summary: a cannot recover by itself; gpuhc status a gives the next step}

  - name: a drain is long after 6 hours, and a hold after a week
    interval: 5m
    input_series:
      - {series: 'gpuhc_incident_start_timestamp_seconds{node="a"}', values: -21500x1}
      - {series: 'gpuhc_incident_start_timestamp_seconds{node="held"}', values: -604700x1}
      - {series: 'gpuhc_incident_state{node="a", state="held"}', values: 0x1}
      - {series: 'gpuhc_incident_state{node="held", state="held"}', values: 1x1}
    alert_rule_test:
      - {alertname: GpuhcNodeDrainedLong, eval_time: 0m}
      - {alertname: GpuhcNodeHeldLong, eval_time: 0m}
      - alertname: GpuhcNodeDrainedLong
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations: {summary: a has been out of service for over 6 hours; see gpuhc status a}
      - alertname: GpuhcNodeHeldLong
        eval_time: 5m
        exp_alerts:
          - exp_labels: {node: held, severity: info}
            exp_annotations: {summary: "held is held, and has been out of service for over a week; see gpuhc status held"}

  - name: the fleet limit is one alert
    interval: 5m
    input_series:
      - {series: 'gpuhc_fleet_limit_tripped{job="node", node="a"}', values: 0 1}
      - {series: 'gpuhc_fleet_limit_tripped{job="node", node="b"}', values: 0 1}
      - {series: 'gpuhc_fleet_limit_tripped{job="node", node="c"}', values: 0 0}
    alert_rule_test:
      - {alertname: GpuhcFleetLimitTripped, eval_time: 0m}
      - alertname: GpuhcFleetLimitTripped
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: node, severity: critical}
            exp_annotations:
              summary: fleet.max_drains is reached, and 2 failing node(s) stay in service; see gpuhc status --problems

  - name: a paused node is not silent until its pause is over
    interval: 5m
    input_series:
      - {series: 'gpuhc_last_check_timestamp_seconds{node="well"}', values: 0+300x12}
      - {series: 'gpuhc_last_check_timestamp_seconds{node="silent"}', values: 0x5 1800+300x6}
      - {series: 'gpuhc_last_check_timestamp_seconds{node="paused"}', values: 0x12}
      - {series: 'gpuhc_pause_end_timestamp_seconds{node="paused"}', values: 1800x12}
      - {series: 'gpuhc_paused{node="paused"}', values: 1x12}
    alert_rule_test:
      - {alertname: GpuhcCheckerSilent, eval_time: 10m}
      - alertname: GpuhcCheckerSilent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: silent, severity: critical}
            exp_annotations: {summary: No health check has finished on silent for 15 minutes; run gpuhc doctor on that node}
      - {alertname: GpuhcCheckerSilent, eval_time: 35m}
      - alertname: GpuhcCheckerSilent
        eval_time: 50m
        exp_alerts:
          - exp_labels: {node: paused, severity: critical}
            exp_annotations: {summary: No health check has finished on paused for 15 minutes; run gpuhc doctor on that node}

  - name: a textfile is missed where it was, or is expected
    interval: 5m
    input_series:
      - {series: 'up{instance="gone"}', values: 1x5}
      - {series: 'up{instance="never", gpuhc="expected"}', values: 1x5}
      - {series: 'up{instance="well", gpuhc="expected"}', values: 1x5}
      - {series: 'up{instance="paused"}', values: 1x5}
      - {series: 'up{instance="login"}', values: 1x5}
      - {series: 'up{instance="off", gpuhc="expected"}', values: 1 0x4}
      - {series: 'gpuhc_last_check_timestamp_seconds{instance="gone"}', values: 0 stale}
      - {series: 'gpuhc_last_check_timestamp_seconds{instance="well"}', values: 0+300x5}
      - {series: 'gpuhc_last_check_timestamp_seconds{instance="paused"}', values: 0 stale}
      - {series: 'gpuhc_last_check_timestamp_seconds{instance="off"}', values: 0 stale}
      - {series: 'gpuhc_pause_end_timestamp_seconds{instance="paused"}', values: 7200 stale}
    alert_rule_test:
      - {alertname: GpuhcTextfileMissing, eval_time: 10m}
      - alertname: GpuhcTextfileMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: gone, severity: critical}
            exp_annotations: {summary: gone serves no gpuhc metrics; check prometheus.textfile and gpuhc's log on that node}
          - exp_labels: {instance: never, gpuhc: expected, severity: critical}
            exp_annotations: {summary: never serves no gpuhc metrics; check prometheus.textfile and gpuhc's log on that node}

  - name: an unknown and a failing export must last
    interval: 5m
    input_series:
      - {series: 'gpuhc_node_health{node="a"}', values: 2x12}
      - {series: 'gpuhc_node_health{node="b"}', values: 2x5 0 2x5}
      - {series: 'gpuhc_export_failing{node="a", receiver="otel"}', values: 1x3}
      - {series: 'gpuhc_export_failing{node="b", receiver="otel"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: GpuhcHealthUnknown
        eval_time: 1h
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations: {summary: A check on a has not been able to run for an hour; run gpuhc check on that node}
      - alertname: GpuhcExportFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {node: a, receiver: otel, severity: warning}
            exp_annotations: {summary: a cannot export to otel; gpuhc's log on that node says why}

  - name: a checker that dies during a pause is noticed
    interval: 5m
    input_series:
      - {series: 'gpuhc_export_timestamp_seconds{node="alive"}', values: 0+300x4}
      - {series: 'gpuhc_export_timestamp_seconds{node="dead"}', values: 0x4}
      - {series: 'gpuhc_export_timestamp_seconds{node="live"}', values: 0x4}
      - {series: 'gpuhc_pause_end_timestamp_seconds{node="alive"}', values: 7200x4}
      - {series: 'gpuhc_pause_end_timestamp_seconds{node="dead"}', values: 7200x4}
    alert_rule_test:
      - alertname: GpuhcCheckerSilentWhilePaused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: dead, severity: warning}
            exp_annotations: {summary: "dead is paused, and its health check has stopped; run gpuhc doctor on that node"}

  - name: a common cause is one alert, and a stall must last
    interval: 5m
    input_series:
      - {series: 'gpuhc_common_cause{node="a", shared="block r1", since="5"}', values: 1x6}
      - {series: 'gpuhc_common_cause{node="b", shared="block r1", since="5"}', values: 1x6}
      - {series: 'gpuhc_stalled_gpus{node="a"}', values: 8x6}
      - {series: 'gpuhc_stalled_gpus{node="b"}', values: 8 8 0 8x3}
    alert_rule_test:
      - alertname: GpuhcCommonCause
        eval_time: 0m
        exp_alerts:
          - exp_labels: {shared: block r1, since: "5", severity: warning}
            exp_annotations: {summary: 2 node(s) have failed together (block r1); see gpuhc status --problems}
      - alertname: GpuhcJobStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {node: a, severity: info}
            exp_annotations: {summary: "A stalled job holds 8 GPU(s) on a; find it with squeue -w a, then run gpuhc hang JOB"}

  - name: a withheld GPU and a forgotten dry run are told after a day
    interval: 5m
    input_series:
      - {series: 'gpuhc_gpu_withheld{node="a", gpu="3"}', values: 1x288}
      - {series: 'gpuhc_unprotected{node="b", why="dry-run"}', values: 1x288}
      - {series: 'gpuhc_unprotected{node="b", why="paused"}', values: 0x288}
    alert_rule_test:
      - {alertname: GpuhcGpuWithheldLong, eval_time: 23h}
      - {alertname: GpuhcNodesUnprotected, eval_time: 23h}
      - alertname: GpuhcGpuWithheldLong
        eval_time: 1d
        exp_alerts:
          - exp_labels: {node: a, gpu: "3", severity: info}
            exp_annotations: {summary: "GPU 3 on a has been withheld from jobs for a day; to drain and repair the node now, run gpuhc requalify a"}
      - alertname: GpuhcNodesUnprotected
        eval_time: 1d
        exp_alerts:
          - exp_labels: {why: dry-run, severity: info}
            exp_annotations: {summary: "Some nodes have been unprotected for a day (dry-run), so a fault might not drain them; see gpuhc status --problems"}
