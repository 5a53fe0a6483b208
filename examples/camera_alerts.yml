# Prometheus alert rules for `fdd monitor --metrics-port PORT`, scraped under the job name "fdd".
groups:
  - name: fdd-cameras
    rules:
      - alert: CameraFailed
        expr: fdd_camera_condition{condition=~"no_signal|frozen|moved|lens_obstruction|disconnected"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Camera {{ $labels.source }} failed: {{ $labels.condition }}"
      - alert: CameraDegraded
        expr: fdd_camera_condition == 1 and on (instance, source) fdd_camera_status == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Camera {{ $labels.source }} is degraded: {{ $labels.condition }}"
      - alert: CameraNotSampled
        expr: rate(fdd_camera_samples_total[5m]) == 0 unless on (instance, source) fdd_camera_status == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Camera {{ $labels.source }} sends no decodable frames"
      - alert: CameraMonitorDown
        expr: up{job="fdd"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "fdd monitor at {{ $labels.instance }} is unreachable"
