# It answers only while the compose profile `demo` is up.
apiVersion: 1
datasources:
  - name: Simulated demo
    uid: trainmon-demo
    type: prometheus
    access: proxy
    url: http://demo-prometheus:9090
    editable: false
    jsonData:
      timeInterval: 5s
