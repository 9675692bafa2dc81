groups:
  - name: carpool
    rules:
      - alert: CarpoolDown
        expr: up{job="carpool"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: CarpoolModelNotReady
        expr: min by (model) (carpool_model_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no working worker on a server."

      - alert: CarpoolModelFailing
        expr: |
          sum by (model) (rate(carpool_requests_total{status=~"500|502"}[5m]))
            / sum by (model) (rate(carpool_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} fails over 1% of its requests."

      - alert: CarpoolOverloaded
        expr: |
          sum by (model) (rate(carpool_requests_total{status=~"503|504"}[5m]))
            / sum by (model) (rate(carpool_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} refuses, or is late for, over 1% of its requests."

      - alert: CarpoolRequestMemoryFull
        expr: avg_over_time(carpool_request_memory_bytes[5m]) / carpool_request_memory_limit_bytes > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} keep most of request_memory_bytes in use."

      - alert: CarpoolSlowQueue
        expr: histogram_quantile(0.99, sum by (model, le) (rate(carpool_queue_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait over a second at p99."

      - alert: CarpoolWorkersRestarting
        expr: sum by (model) (increase(carpool_worker_restarts_total[10m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps losing workers."
