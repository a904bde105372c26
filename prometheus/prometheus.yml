# The addresses are those of docker-compose.yml. `trainmon up` runs a copy with its own in their place.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

storage:
  tsdb:
    out_of_order_time_window: 90d # how far back `trainmon backfill` may write

# To keep the series in a long-term store too. `trainmon up` takes --remote-write-url.
# remote_write:
#   - url: http://store:8428/api/v1/write

rule_files:
  - rules/*.yml
  - rules/*.yaml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
      basic_auth: &login # compose and `trainmon up` write this file
        username: trainmon
        password_file: /login/password

scrape_configs:
  - job_name: trainmon
    # Series pushed in the Pushgateway's way keep the `job` and `instance` that they came with.
    honor_labels: true
    static_configs:
      - targets: ["exporter:9400"]
    file_sd_configs: # other hosts' exporters
      - files: [targets/*.yml, targets/*.yaml, targets/*.json]

  - job_name: trainmon-relay
    static_configs:
      - targets: ["relay:9401"]

  - job_name: trainmon-alertmanager
    basic_auth: *login
    static_configs:
      - targets: ["alertmanager:9093"]
    metric_relabel_configs: # of its hundreds of series, only whether it gets through
      - source_labels: [__name__]
        regex: alertmanager_notifications_(failed_)?total
        action: keep
