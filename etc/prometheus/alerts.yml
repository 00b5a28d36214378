# Alert rules for gpuhc's metrics. List this file under rule_files in prometheus.yml.
# The times suit HealthCheckInterval=60. After a change, run: promtool test rules alerts_test.yml
groups:
  - name: gpuhc-nodes
    rules:
      # gpuhc drains and repairs the node by itself, so a failure alone wakes nobody.
      - alert: GpuhcGpuFailure
        expr: gpuhc_gpu_health == 3
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} has failed; see gpuhc status {{ $labels.node }} --gpus"

      - alert: GpuhcNodeFailure
        expr: gpuhc_node_health == 3 unless on (instance, node) gpuhc_gpu_health == 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has failed a check; see gpuhc status {{ $labels.node }}"

      # The limit is each GPU's own, as the health check reads it from the driver.
      - alert: GpuhcGpuHot
        expr: gpuhc_gpu_temperature_celsius and on (instance, node, gpu) gpuhc_finding{code="hot"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} is overheating, at {{ $value }} C; check its cooling"

      - alert: GpuhcGpuSlow
        expr: |
          gpuhc_finding{code=~"slowdown|speed", gpu!="", status="warning"}
          unless on (instance, node) gpuhc_paused == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} runs slowly; see gpuhc status {{ $labels.node }} --gpus"

      - alert: GpuhcNodeNeedsPerson
        expr: gpuhc_needs_person == 1 unless on (instance, node) gpuhc_paused == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot recover by itself; gpuhc status {{ $labels.node }} gives the next step"

      - alert: GpuhcNodeHeldLong
        expr: |
          time() - gpuhc_incident_start_timestamp_seconds > 7 * 86400
          and on (instance, node) gpuhc_incident_state{state="held"} == 1
          unless on (instance, node) gpuhc_paused == 1
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.node }} is held, and has been out of service for over a week; see gpuhc status {{ $labels.node }}"

      - alert: GpuhcNodeDrainedLong
        expr: |
          time() - gpuhc_incident_start_timestamp_seconds > 6 * 3600
          unless on (instance, node) (gpuhc_incident_state{state="held"} == 1 or gpuhc_paused == 1)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been out of service for over 6 hours; see gpuhc status {{ $labels.node }}"

      # One alert for the fleet, since the cause is usually one that the nodes share.
      - alert: GpuhcFleetLimitTripped
        expr: count by (job) (gpuhc_fleet_limit_tripped == 1 unless on (instance, node) gpuhc_paused == 1)
        labels: {severity: critical}
        annotations:
          summary: "fleet.max_drains is reached, and {{ $value }} failing node(s) stay in service; see gpuhc status --problems"

      - alert: GpuhcCommonCause
        expr: count by (job, shared, since) (gpuhc_common_cause unless on (instance, node) gpuhc_paused == 1)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} node(s) have failed together ({{ $labels.shared }}); see gpuhc status --problems"

      - alert: GpuhcGpuWithheldLong
        expr: gpuhc_gpu_withheld unless on (instance, node) gpuhc_paused == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} has been withheld from jobs for a day; to drain and repair the node now, run gpuhc requalify {{ $labels.node }}"

      - alert: GpuhcJobStalled
        expr: gpuhc_stalled_gpus > 0 unless on (instance, node) gpuhc_paused == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "A stalled job holds {{ $value }} GPU(s) on {{ $labels.node }}; find it with squeue -w {{ $labels.node }}, then run gpuhc hang JOB"

  - name: gpuhc-itself
    rules:
      # This uses the time at which the pause ends, because gpuhc_paused stays 1 in a file that is no longer written.
      - alert: GpuhcCheckerSilent
        expr: |
          time() - gpuhc_last_check_timestamp_seconds > 600
          unless on (instance, node) time() - gpuhc_pause_end_timestamp_seconds < 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No health check has finished on {{ $labels.node }} for 15 minutes; run gpuhc doctor on that node"

      # Only a warning, since whoever paused the node may have stopped slurmd.
      - alert: GpuhcCheckerSilentWhilePaused
        expr: |
          time() - gpuhc_export_timestamp_seconds > 600
          and on (instance, node) time() - gpuhc_pause_end_timestamp_seconds < 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is paused, and its health check has stopped; run gpuhc doctor on that node"

      - alert: GpuhcNodesUnprotected
        expr: count by (job, why) (gpuhc_unprotected == 1)
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "Some nodes have been unprotected for a day ({{ $labels.why }}), so a fault might not drain them; see gpuhc status --problems"

      # node_exporter answers without our metrics, and had them in the last day or has the target label gpuhc="expected".
      - alert: GpuhcTextfileMissing
        expr: |
          (
            up{gpuhc="expected"} == 1
            or up == 1 and on (job, instance) last_over_time(gpuhc_last_check_timestamp_seconds[1d])
          )
          unless on (job, instance) gpuhc_last_check_timestamp_seconds
          unless on (job, instance) time() - last_over_time(gpuhc_pause_end_timestamp_seconds[1d]) < 600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves no gpuhc metrics; check prometheus.textfile and gpuhc's log on that node"

      - alert: GpuhcHealthUnknown
        expr: gpuhc_node_health == 2 unless on (instance, node) gpuhc_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A check on {{ $labels.node }} has not been able to run for an hour; run gpuhc check on that node"

      - alert: GpuhcExportFailing
        expr: gpuhc_export_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot export to {{ $labels.receiver }}; gpuhc's log on that node says why"
