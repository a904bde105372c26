apiVersion: 1
datasources:
  - name: Prometheus
    uid: trainmon-prometheus # dashboards refer to it, and changing it breaks an existing Grafana volume
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    basicAuth: true
    basicAuthUser: trainmon
    secureJsonData:
      basicAuthPassword: $PROMETHEUS_PASSWORD # start.sh sets it
    isDefault: true
    editable: false
    jsonData:
      timeInterval: 5s # Prometheus's scrape interval
