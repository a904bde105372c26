# trainmon's own health.
groups:
  - name: monitor-alerts
    rules:
      - alert: ExporterDown
        expr: up{job="trainmon"} == 0
        for: 1m # longer than a restart
        keep_firing_for: 90s # it silences the host's other alerts, until those that still hold have fired again
        labels: { severity: critical }
        annotations:
          summary: The exporter is down
          description: >-
            Prometheus has not reached {{ $labels.instance }} for a minute.
          runbook_url: http://127.0.0.1:9400/runbooks#exporterdown
          host: &host >-
            {{ with printf "last_over_time(trainmon_build_info{instance=%q}[1h])" $labels.instance | query
            }}{{ . | first | label "Hostname" }}{{ end }}
          run: >-
            {{ range $n, $each := printf "last_over_time(instance_run:live:info{instance=%q}[2m])" $labels.instance
            | query | sortByLabel "run" }}{{ if $n }}, {{ end }}{{ $each.Labels.run }}{{ end }}

      # With no target, as when a DaemonSet matches no node, nothing is down.
      - alert: ExporterMissing
        expr: absent(up{job="trainmon"})
        for: 10m # longer than pulling an image
        labels: { severity: critical }
        annotations:
          summary: There is no exporter
          description: >-
            Prometheus knows of no exporter, so nothing is being watched.
          runbook_url: http://127.0.0.1:9400/runbooks#exportermissing

      # Only a source that has worked has an age. A GPU that is there counts even if it never answered.
      - alert: ExporterSourceDown
        expr: |
          max by (instance, source, path) (trainmon_source_up) == 0
          and (
            group by (instance, source, path) (trainmon_source_age_seconds or ALERTS{alertname="ExporterSourceDown"})
            or on (instance, source) group by (instance, source) (
              trainmon_source_up{source="gpu"} and on (instance) trainmon_gpu_expected == 1
            )
          )
          unless (
            max by (instance, source) (trainmon_source_up{source=~"gpu|xid"}) and on (instance) trainmon_gpu_expected == 0
          )
        for: 2m
        keep_firing_for: 2m
        labels: { severity: '{{ if match "^(gpu|log|logdir)$" $labels.source }}critical{{ else }}warning{{ end }}' }
        annotations:
          summary: The exporter cannot read a source
          description: >-
            {{ $labels.instance }} has not read {{ $labels.source }}{{ with $labels.path }} {{ . }}{{ end }} for two minutes.
          runbook_url: http://127.0.0.1:9400/runbooks#exportersourcedown
          what: '{{ $labels.source }}{{ with $labels.path }} {{ . }}{{ end }}'
          host: *host

      - alert: ExporterDroppingData
        expr: |
          sum by (instance, reason) (
            increase(trainmon_source_dropped_total[10m])
            or label_replace(trainmon_series_dropped, "reason", "series_cap", "", "")
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: The exporter is dropping data
          description: >-
            {{ $labels.instance }} has dropped about {{ $value | printf "%.0f" }} ({{ $labels.reason }}).
          runbook_url: http://127.0.0.1:9400/runbooks#exporterdroppingdata

      # The other chats get this one.
      - alert: NotificationsFailing
        expr: |
          max by (chat) (
            trainmon_chat_failing or label_replace(trainmon_heartbeat_failing, "chat", "heartbeat", "", "")
          ) == 1
        for: 15m # longer than DingTalk's block
        labels: { severity: critical }
        annotations:
          summary: A chat is not getting messages
          description: >-
            The last message to {{ $labels.chat }} failed.
          runbook_url: http://127.0.0.1:9400/runbooks#notificationsfailing

      # This shows on the dashboards. Only a missed heartbeat can bring it to a person.
      - alert: NotifierDown
        expr: up{job=~"trainmon-relay|trainmon-alertmanager"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Alerts cannot be delivered
          description: >-
            Prometheus has not reached {{ $labels.job }} for two minutes.
          runbook_url: http://127.0.0.1:9400/runbooks#notifierdown

      # The series exists only while TRAINMON_HEARTBEAT_URL is set.
      - alert: Heartbeat
        expr: group(trainmon_heartbeat_failing)
        labels: { severity: none }
        annotations:
          summary: The alerting path works
          description: >-
            It fires all the time, and the relay calls the heartbeat URL every minute.
          runbook_url: http://127.0.0.1:9400/runbooks#heartbeat
