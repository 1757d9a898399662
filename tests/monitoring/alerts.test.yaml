# For `promtool test rules`. Each alert has a job that must fire it, and one that comes close and must not.
rule_files: [../../charts/reslice/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'reslice_phase{etj_namespace="ml", etj="stuck", phase="Waiting"}', values: 1x20}
      - {series: 'reslice_phase{etj_namespace="ml", etj="brief", phase="Waiting"}', values: 1x13 0 1x5}
    alert_rule_test:
      - {alertname: ResliceJobWaiting, eval_time: 14m, exp_alerts: []}
      - alertname: ResliceJobWaiting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, etj_namespace: ml, etj: stuck, phase: Waiting}
            exp_annotations: {summary: "ml/stuck has waited for 15 minutes. `reslice status` says why."}

  - interval: 1m
    input_series:
      - {series: 'reslice_phase{etj_namespace="ml", etj="broken", phase="Failed"}', values: 0 1}
      - {series: 'reslice_phase{etj_namespace="ml", etj="well", phase="Failed"}', values: 0 0}
    alert_rule_test:
      - alertname: ResliceJobFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, etj_namespace: ml, etj: broken, phase: Failed}
            exp_annotations: {summary: ml/broken has failed.}

  - interval: 1m
    input_series:
      - {series: 'reslice_checkpoint_failing{etj_namespace="ml", etj="denied"}', values: 0 1 1}
      - {series: 'reslice_checkpoint_failing{etj_namespace="ml", etj="once"}', values: 0 1 0}
    alert_rule_test:
      - alertname: ResliceCheckpointFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, etj_namespace: ml, etj: denied}
            exp_annotations: {summary: ml/denied cannot save checkpoints.}

  - interval: 1m
    input_series:
      - {series: 'reslice_snapshot_age_seconds{etj_namespace="ml", etj="stale"}', values: 0+60x40}
      - {series: 'reslice_phase{etj_namespace="ml", etj="stale", phase="Running"}', values: 1x40}
      - {series: 'reslice_snapshot_age_seconds{etj_namespace="ml", etj="suspended"}', values: 0+60x40}
      - {series: 'reslice_phase{etj_namespace="ml", etj="suspended", phase="Running"}', values: 0x40}
    alert_rule_test:
      - {alertname: ResliceSnapshotStale, eval_time: 30m, exp_alerts: []}
      - alertname: ResliceSnapshotStale
        eval_time: 37m
        exp_alerts:
          - exp_labels: {severity: warning, etj_namespace: ml, etj: stale}
            exp_annotations: {summary: ml/stale would lose over half an hour in a crash.}

  - interval: 1m
    input_series:
      - {series: 'reslice_slice_slow{etj_namespace="ml", etj="gpt", slice="2"}', values: 1x11}
      - {series: 'reslice_slice_slow{etj_namespace="ml", etj="gpt", slice="0"}', values: 0x5 1x5}
    alert_rule_test:
      - alertname: ResliceSliceSlow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, etj_namespace: ml, etj: gpt, slice: "2"}
            exp_annotations: {summary: "Slice 2 holds up ml/gpt. `reslice status` names its pod."}

  - interval: 1m
    input_series:
      - {series: 'reslice_seconds_total{etj_namespace="ml", etj="poor", activity="productive"}', values: 0+45x130}
      - {series: 'reslice_phase{etj_namespace="ml", etj="poor", phase="Running"}', values: 1x130}
      # It is poor because it resizes all the time, which must not restart the alert's wait.
      - {series: 'reslice_seconds_total{etj_namespace="ml", etj="flapping", activity="productive"}', values: 0+30x130}
      - {series: 'reslice_phase{etj_namespace="ml", etj="flapping", phase="Running"}', values: 1x40 0 1x40 0 1x47}
      - {series: 'reslice_phase{etj_namespace="ml", etj="flapping", phase="Resizing"}', values: 0x40 1 0x40 1 0x47}
      # In its first hour a job has less than an hour of productive time, which is no fault.
      - {series: 'reslice_seconds_total{etj_namespace="ml", etj="good", activity="productive"}', values: 0+57x130}
      - {series: 'reslice_phase{etj_namespace="ml", etj="good", phase="Running"}', values: 1x130}
    alert_rule_test:
      - {alertname: ResliceGoodputLow, eval_time: 59m, exp_alerts: []}
      - alertname: ResliceGoodputLow
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning, etj_namespace: ml, etj: poor, activity: productive}
            exp_annotations: {summary: ml/poor spends under 80% of its time on new steps.}
          - exp_labels: {severity: warning, etj_namespace: ml, etj: flapping, activity: productive}
            exp_annotations: {summary: ml/flapping spends under 80% of its time on new steps.}
