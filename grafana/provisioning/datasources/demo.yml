# Compose mounts grafana/demo/datasource.yml here. Under `trainmon up` there is no such data source.
apiVersion: 1
