"""`trainmon up`: starts Prometheus, Alertmanager and Grafana without Docker."""
