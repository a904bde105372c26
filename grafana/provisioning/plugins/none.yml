# Grafana logs an error at each start if this directory is missing.
apiVersion: 1
