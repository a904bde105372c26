apiVersion: 1
providers:
  - name: trainmon
    type: file
    folder: trainmon
    updateIntervalSeconds: 30
    options:
      path: /etc/grafana/dashboards
