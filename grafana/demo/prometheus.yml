# The compose profile `demo` has a Prometheus of its own, with no Alertmanager:
# simulated series never mix with yours, and its alerts reach no chat.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - /etc/rules/*.yml

scrape_configs:
  - job_name: trainmon
    honor_labels: true
    static_configs:
      - targets: ["demo:9400"]
