"""The source of grafana/dashboards/*.json. `make dashboards` writes them."""
