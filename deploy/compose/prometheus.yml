global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: carpool
    metrics_path: /_carpool/metrics
    # With API keys, add:  authorization: {credentials_file: /path/to/key}
    static_configs:
      - targets: [carpool:8080]
