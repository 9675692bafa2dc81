# docker compose -f deploy/compose/compose.yaml up --build
name: carpool

services:
  carpool:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: ${EXTRAS:-}
        PACKAGES: ${PACKAGES:-}
    command: serve ${TARGETS:---demo}
    volumes:
      - ${MODELS:-../../examples}:/opt/ml/model:ro
    ports:
      - 127.0.0.1:8000:8080
    init: true
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    stop_grace_period: 35s  # Longer than grace_ms.
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/carpool.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/carpool.yml:ro
      - ./grafana/carpool.json:/etc/grafana/dashboards/carpool.json:ro
    ports:
      - 127.0.0.1:3000:3000
    restart: unless-stopped
