# Run with `promtool test rules prometheus/tests/*.yml`. The clock starts at 0, and a value lasts 15 s.
rule_files: [../rules/gpu.yml, ../rules/monitor.yml, ../rules/training.yml]
evaluation_interval: 15s
group_eval_order: [gpu-short-names, gpu-alerts, monitor-alerts, training-alerts]

tests:
  - name: an exporter that stays down fires and cuts its live runs off, while a restart does not
    interval: 15s
    input_series:
      - { series: 'up{job="trainmon",instance="a"}', values: 1 0x9 }
      - { series: 'up{job="trainmon",instance="b"}', values: 1 0 0 0 1x6 }
      - { series: 'trainmon_build_info{instance="a",Hostname="box"}', values: 1 stale }
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 1 stale }
      - { series: 'training_run_state{instance="a",run="done",state="running"}', values: 0 stale }
      - { series: 'training_run_state{instance="b",run="other",state="running"}', values: 1x100 }
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="TrainingCutOff",alertstate="firing"})
        eval_time: 90s
        exp_samples: [{ labels: '{run="job"}', value: 1 }]
    alert_rule_test:
      - eval_time: 90s
        alertname: ExporterDown
        exp_alerts:
          - exp_labels: { severity: critical, job: trainmon, instance: a }
            exp_annotations:
              summary: "The exporter is down"
              description: "Prometheus has not reached a for a minute."
              host: "box"
              run: "job"
              runbook_url: "http://127.0.0.1:9400/runbooks#exporterdown"

  - name: an exporter that is back goes on silencing its host until a hot GPU has fired again
    interval: 15s
    input_series:
      - { series: 'up{job="trainmon",instance="a"}', values: 1x9 0x29 1x20 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{instance="a",gpu="0"}', values: 90x9 stale _x29 90x20 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing",severity="critical"})
        eval_time: 10m45s
        exp_samples: [{ labels: '{alertname="ExporterDown"}', value: 1 }]
      - expr: count by (alertname) (ALERTS{alertstate="firing",alertname=~"ExporterDown|GpuTemperatureHigh"})
        eval_time: 11m15s
        exp_samples:
          - { labels: '{alertname="ExporterDown"}', value: 1 }
          - { labels: '{alertname="GpuTemperatureHigh"}', value: 1 }

  - name: a source that worked and a GPU that is there fire, while a host with no GPU and a directory to come do not
    interval: 15s
    input_series:
      - { series: 'trainmon_source_up{instance="a",source="logdir",path="/runs"}', values: 1 0x30 }
      - { series: 'trainmon_source_age_seconds{instance="a",source="logdir",path="/runs"}', values: 1x10 stale }
      - { series: 'trainmon_source_up{instance="a",source="logdir",path="/later"}', values: 0x30 }
      - { series: 'trainmon_source_up{instance="a",source="disk"}', values: 1 0x30 }
      - { series: 'trainmon_source_age_seconds{instance="a",source="disk"}', values: 1x30 }
      - { series: 'trainmon_source_up{instance="a",source="gpu"}', values: 0x30 }
      - { series: 'trainmon_gpu_expected{instance="a"}', values: 1x30 }
      - { series: 'trainmon_source_up{instance="laptop",source="gpu"}', values: 0x30 }
      - { series: 'trainmon_source_age_seconds{instance="laptop",source="gpu"}', values: 1x30 }
      - { series: 'trainmon_source_up{instance="laptop",source="xid"}', values: 0x30 }
      - { series: 'trainmon_source_age_seconds{instance="laptop",source="xid"}', values: 1x30 }
      - { series: 'trainmon_gpu_expected{instance="laptop"}', values: 0x30 }
    promql_expr_test:
      - expr: count by (source) (ALERTS{alertname="ExporterSourceDown",alertstate="firing"})
        eval_time: 90s
        exp_samples: []
      - expr: count by (instance, source, path, severity) (ALERTS{alertname="ExporterSourceDown",alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - { labels: '{instance="a",source="logdir",path="/runs",severity="critical"}', value: 1 }
          - { labels: '{instance="a",source="disk",severity="warning"}', value: 1 }
          - { labels: '{instance="a",source="gpu",severity="critical"}', value: 1 }

  - name: fresh drops fire, and a count that stands still does not
    interval: 15s
    input_series:
      - { series: 'trainmon_source_dropped_total{instance="a",reason="tag_cap"}', values: 0+5x9 }
      - { series: 'trainmon_source_dropped_total{instance="a",reason="damaged"}', values: 3x9 }
      - { series: 'trainmon_series_dropped{instance="a"}', values: 0x9 }
      - { series: 'trainmon_series_dropped{instance="b"}', values: 40x9 }
    promql_expr_test:
      - expr: count by (instance, reason) (ALERTS{alertname="ExporterDroppingData",alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - { labels: '{instance="a",reason="tag_cap"}', value: 1 }
          - { labels: '{instance="b",reason="series_cap"}', value: 1 }

  - name: a chat that keeps failing and a relay that stays down fire, while a ten-minute block and a restart do not
    interval: 15s
    input_series:
      - { series: 'trainmon_chat_failing{chat="feishu"}', values: 1x70 }
      - { series: 'trainmon_chat_failing{chat="dingtalk"}', values: 1x44 0x26 }
      - { series: 'up{job="trainmon-relay"}', values: 0x70 }
      - { series: 'up{job="trainmon-alertmanager"}', values: 0x3 1x67 }
    promql_expr_test:
      - expr: count by (chat) (ALERTS{alertname="NotificationsFailing",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{ labels: '{chat="feishu"}', value: 1 }]
      - expr: count by (job) (ALERTS{alertname="NotifierDown",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{job="trainmon-relay"}', value: 1 }]

  - name: the heartbeat fires only while it has somewhere to go
    interval: 15s
    input_series:
      - { series: 'trainmon_heartbeat_failing', values: 0x3 stale }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertname="Heartbeat",alertstate="firing"})
        eval_time: 30s
        exp_samples: [{ labels: '{alertname="Heartbeat"}', value: 1 }]
      - expr: count by (alertname) (ALERTS{alertname="Heartbeat",alertstate="firing"})
        eval_time: 2m
        exp_samples: []

  - name: no exporter at all
    interval: 1m
    input_series:
      - { series: 'up{job="trainmon", instance="a:9400"}', values: _x15 1x10 }
    promql_expr_test:
      - expr: count(ALERTS{alertname="ExporterMissing", alertstate="firing"})
        eval_time: 11m
        exp_samples: [{ value: 1 }]
      - { expr: 'ALERTS{alertname="ExporterMissing"}', eval_time: 17m, exp_samples: [] }
