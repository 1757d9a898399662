groups:
  - name: reslice
    rules:
      - alert: ResliceJobWaiting
        expr: reslice_phase{phase="Waiting"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.etj_namespace }}/{{ $labels.etj }} has waited for 15 minutes. `reslice status` says why."
      - alert: ResliceJobFailed
        expr: reslice_phase{phase="Failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.etj_namespace }}/{{ $labels.etj }} has failed."
      - alert: ResliceCheckpointFailing
        expr: reslice_checkpoint_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.etj_namespace }}/{{ $labels.etj }} cannot save checkpoints."
      - alert: ResliceSnapshotStale
        expr: reslice_snapshot_age_seconds > 1800 and on (etj_namespace, etj) reslice_phase{phase="Running"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.etj_namespace }}/{{ $labels.etj }} would lose over half an hour in a crash."
      - alert: ResliceSliceSlow
        expr: reslice_slice_slow == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Slice {{ $labels.slice }} holds up {{ $labels.etj_namespace }}/{{ $labels.etj }}. `reslice status` names its pod."
      - alert: ResliceGoodputLow
        expr: >-
          rate(reslice_seconds_total{activity="productive"}[1h]) < 0.8
          and on (etj_namespace, etj) max_over_time(reslice_phase{phase="Running"}[15m]) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.etj_namespace }}/{{ $labels.etj }} spends under 80% of its time on new steps."
