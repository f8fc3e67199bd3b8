# Prometheus rules for `rdma-gpu-bench watch`, whose scrape job they expect to be called rdma-gpu-bench-watch.
# A finding has been confirmed before it shows, so its alert does not wait.
groups:
  - name: rdma-gpu-bench-watch
    rules:
      - alert: RdmaPartFailed
        expr: rdma_gpu_bench_watch_finding_opened_seconds{status="fail"}
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.part }} {{ $labels.cause }}: {{ $labels.host }} {{ $labels.nic }} {{ $labels.link }}'
      - alert: RdmaPartWarns
        expr: rdma_gpu_bench_watch_finding_opened_seconds{status="warn"}
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.part }} {{ $labels.cause }}: {{ $labels.host }} {{ $labels.nic }} {{ $labels.link }}'
      - alert: RdmaWatchIsBlind
        expr: >-
          rdma_gpu_bench_watch_blind == 1
          or time() - rdma_gpu_bench_watch_timestamp_seconds > 120
          or up{job="rdma-gpu-bench-watch"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The fabric is not being watched
      - alert: RdmaHostIsAway
        # It is longer than a reboot.
        expr: rdma_gpu_bench_watch_host_up == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: '{{ $labels.host }} has not been watched for 30 minutes'
