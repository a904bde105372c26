route:
  receiver: chat # everything but warnings, so a rule with no severity is sent too
  group_by: [alertname]
  group_wait: 10s
  group_interval: 5m
  repeat_interval: 24h
  routes:
    - matchers: ['severity="warning"']
      receiver: nobody # recorded and shown, never sent

receivers:
  - name: nobody
  - name: chat
    # Under compose, uncomment the next line, put in your address, and run `docker compose restart alertmanager`.
    # webhook_configs: [{ url: "https://example.org/your-hook" }]
    # `trainmon up` adds the address in TRAINMON_WEBHOOK_URL by itself.
