# Run with `promtool test rules prometheus/tests/*.yml`. The clock starts at 0, and a value lasts 15 s.
rule_files: [../rules/gpu.yml, ../rules/monitor.yml, ../rules/training.yml]
evaluation_interval: 15s
group_eval_order: [gpu-short-names, gpu-alerts, monitor-alerts, training-alerts]

tests:
  - name: each finding fires although it was never seen active, and not once it is ten minutes old
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="failure",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="failure"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="stall",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="stall"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="non_finite",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="non_finite"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="collapse",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="collapse"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="divergence",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="divergence"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="spike",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="spike"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="plateau",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="plateau"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="overfitting",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="overfitting"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="gradient_explosion",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="gradient_explosion"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="gradient_vanishing",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="gradient_vanishing"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="slowdown",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="slowdown"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="memory_growth",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="memory_growth"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="disk_filling",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="disk_filling"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="shared_logdir",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="shared_logdir"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="reward_collapse",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="reward_collapse"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="no_learning",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="no_learning"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="truncation",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="truncation"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="kl_explosion",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="kl_explosion"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="data_wait",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="data_wait"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="straggler",severity="warning"}', values: 0x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="gpu_unused",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="straggler"}', values: 1x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="gpu_unused"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="custom",severity="critical"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="custom"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="guard",severity="warning"}', values: 0x100 }
      - { series: 'training_findings_total{instance="a",run="job",kind="guard"}', values: 1x100 }
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertname=~"Training.+",alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - { labels: '{alertname="TrainingFailed",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingStalled",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingLossNotFinite",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingLossCollapsed",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingDiverged",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingLossSpike",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingPlateau",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingOverfitting",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingGradientExplosion",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingGradientVanishing",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingSlowdown",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingMemoryGrowth",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingDiskFilling",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingSharedLogdir",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingRewardCollapsed",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingNotLearning",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingAnswersTruncated",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingKlExplosion",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingWaitsForData",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingStraggler",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingGpuUnused",severity="warning"}', value: 1 }
          - { labels: '{alertname="TrainingCustomAlert",severity="critical"}', value: 1 }
          - { labels: '{alertname="TrainingMemoryGuard",severity="warning"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertname=~"Training.+",alertstate="firing"})
        eval_time: 10m30s
        exp_samples: []

  - name: an active finding goes on firing, at its latest severity and through a restart of the exporter
    interval: 15s
    input_series:
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="disk_filling",severity="warning"}', values: -3000x4 stale _x3 -3000x9 }
      - { series: 'training_findings_total{instance="a",run="job",kind="disk_filling"}', values: 2x4 stale _x3 2x9 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="disk_filling",severity="critical"}', values: -9000x4 stale _x3 -9000x9 }
      - { series: 'training_finding_active{instance="a",run="job",kind="disk_filling"}', values: 1x4 stale _x3 1x9 }
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="TrainingDiskFilling",alertstate="firing"})
        eval_time: 2m
        exp_samples: [{ labels: '{severity="warning"}', value: 1 }]

  - name: an exporter that comes back with old findings and ends replays nothing
    interval: 15s
    input_series:
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="failure",severity="critical"}', values: _x4 -700x9 }
      - { series: 'training_findings_total{instance="a",run="job",kind="failure"}', values: _x4 1x9 }
      - { series: 'training_finding_active{instance="a",run="job",kind="failure"}', values: _x4 1x9 }
      - { series: 'training_run_state{instance="a",run="job",state="failed"}', values: _x4 1x9 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="job"}', values: _x4 -700x9 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="non_finite",severity="critical"}', values: _x4 -700x9 }
      - { series: 'training_findings_total{instance="a",run="job",kind="non_finite"}', values: _x4 1x9 }
      - { series: 'training_run_state{instance="a",run="done",state="running"}', values: _x4 0x9 }
      - { series: 'training_run_state{instance="a",run="done",state="finished"}', values: _x4 1x9 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="done"}', values: _x4 -700x9 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertname=~"Training.+",alertstate="firing"})
        eval_time: 2m
        exp_samples: []

  - name: a crash that was restarted between two scrapes fires, and the next one is a new alert
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="failure",severity="critical"}', values: 0x7 110x9 }
      - { series: 'training_findings_total{instance="a",run="job",kind="failure"}', values: 1x7 2x9 }
    promql_expr_test:
      - expr: count by (episode) (ALERTS{alertname="TrainingFailed",alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{episode="1"}', value: 1 }]
      - expr: count by (episode) (ALERTS{alertname="TrainingFailed",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{episode="2"}', value: 1 }]

  - name: a crash on three nodes is one alert with the first cause, and the node that hangs and times out adds none
    interval: 15s
    input_series:
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="failure",severity="critical"}', values: 0x60 }
      - { series: 'training_findings_total{instance="a",run="job",kind="failure"}', values: 1x60 }
      - { series: 'training_failure_info{instance="a",run="job",cause="nccl_network"}', values: 1x60 }
      - { series: 'training_run_state{instance="a",run="job",state="failed"}', values: 1x60 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="job"}', values: 0x60 }
      - { series: 'training_step{instance="a",run="job",rank="0"}', values: 70x100 }
      - { series: 'training_last_progress_timestamp_seconds{instance="a",run="job",rank="0"}', values: 0x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="b",run="job",kind="failure",severity="critical"}', values: 0x60 }
      - { series: 'training_findings_total{instance="b",run="job",kind="failure"}', values: 1x60 }
      - { series: 'training_failure_info{instance="b",run="job",cause="cuda_oom"}', values: 1x60 }
      - { series: 'training_run_state{instance="b",run="job",state="failed"}', values: 1x60 }
      - { series: 'training_end_timestamp_seconds{instance="b",run="job"}', values: 0x60 }
      - { series: 'training_step{instance="b",run="job",rank="1"}', values: 70x100 }
      - { series: 'training_last_progress_timestamp_seconds{instance="b",run="job",rank="1"}', values: 0x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="c",run="job",kind="failure",severity="critical"}', values: _x44 660x60 }
      - { series: 'training_findings_total{instance="c",run="job",kind="failure"}', values: _x44 1x60 }
      - { series: 'training_failure_info{instance="c",run="job",cause="nccl_timeout"}', values: _x44 1x60 }
      - { series: 'training_run_state{instance="c",run="job",state="failed"}', values: _x44 1x60 }
      - { series: 'training_end_timestamp_seconds{instance="c",run="job"}', values: _x44 660x60 }
      - { series: 'training_step{instance="c",run="job",rank="2"}', values: 70x100 }
      - { series: 'training_last_progress_timestamp_seconds{instance="c",run="job",rank="2"}', values: 0x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="c",run="job",kind="stall",severity="critical"}', values: _x8 120x90 }
      - { series: 'training_findings_total{instance="c",run="job",kind="stall"}', values: _x8 1x90 }
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="TrainingStalled",alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count by (run) (ALERTS{alertname="TrainingFailed",alertstate="firing"})
        eval_time: 12m
        exp_samples: []
    alert_rule_test:
      - eval_time: 1m
        alertname: TrainingFailed
        exp_alerts:
          - exp_labels: { severity: critical, run: job, kind: failure, episode: "1" }
            exp_annotations:
              summary: "Training failed"
              description: "job failed: cuda_oom. Step 70."
              instance: "b"
              cause: "cuda_oom"
              runbook_url: "http://127.0.0.1:9400/runbooks#trainingfailed"

  - name: a hang on four nodes is one alert that names the one rank that differs
    interval: 15s
    input_series:
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="stall",severity="critical"}', values: 0x9 }
      - { series: 'training_findings_total{instance="a",run="job",kind="stall"}', values: 1x100 }
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 0x9 }
      - { series: 'training_step{instance="a",run="job",rank="0"}', values: 70x9 }
      - { series: 'training_rank_sign{instance="a",run="job",rank="0",sign="idle_gpu"}', values: 3x9 }
      - { series: 'training_last_finding_timestamp_seconds{instance="b",run="job",kind="stall",severity="critical"}', values: 1x9 }
      - { series: 'training_findings_total{instance="b",run="job",kind="stall"}', values: 1x100 }
      - { series: 'training_run_state{instance="b",run="job",state="running"}', values: 0x9 }
      - { series: 'training_step{instance="b",run="job",rank="1"}', values: 70x9 }
      - { series: 'training_rank_sign{instance="b",run="job",rank="1",sign="idle_gpu"}', values: 3x9 }
      - { series: 'training_last_finding_timestamp_seconds{instance="c",run="job",kind="stall",severity="critical"}', values: 2x9 }
      - { series: 'training_findings_total{instance="c",run="job",kind="stall"}', values: 1x100 }
      - { series: 'training_run_state{instance="c",run="job",state="running"}', values: 0x9 }
      - { series: 'training_step{instance="c",run="job",rank="2"}', values: 70x9 }
      - { series: 'training_rank_sign{instance="c",run="job",rank="2",sign="idle_gpu"}', values: 3x9 }
      - { series: 'training_last_finding_timestamp_seconds{instance="d",run="job",kind="stall",severity="critical"}', values: 3x9 }
      - { series: 'training_findings_total{instance="d",run="job",kind="stall"}', values: 1x100 }
      - { series: 'training_run_state{instance="d",run="job",state="running"}', values: 0x9 }
      - { series: 'training_step{instance="d",run="job",rank="3"}', values: 70x9 }
      - { series: 'training_rank_sign{instance="d",run="job",rank="3",sign="idle_gpu"}', values: 3x9 }
      - { series: 'training_rank_sign{instance="c",run="job",rank="2",sign="outside_collective"}', values: 2x9 }
      - { series: 'training_rank_sign{instance="a",run="job",rank="0",sign="blocked_on_storage"}', values: 1x9 }
      - { series: 'trainmon_build_info{instance="c",Hostname="node-c"}', values: 1x9 }
    alert_rule_test:
      - eval_time: 1m
        alertname: TrainingStalled
        exp_alerts:
          - exp_labels: { severity: critical, run: job, kind: stall, episode: "1" }
            exp_annotations:
              summary: "Training has stalled"
              description: "job has stopped making progress. Step 70. Suspect: rank 2 (outside_collective)."
              instance: "c"
              rank: "2"
              host: "node-c"
              runbook_url: "http://127.0.0.1:9400/runbooks#trainingstalled"

  - name: ranks sent in the Pushgateway's way neither hide a stall nor become its suspect
    interval: 15s
    input_series:
      - { series: 'training_run_state{job="trainmon",instance="a",run="job",state="running"}', values: 0x9 }
      - { series: 'training_last_finding_timestamp_seconds{job="trainmon",instance="a",run="job",kind="stall",severity="critical"}', values: 0x9 }
      - { series: 'training_findings_total{job="trainmon",instance="a",run="job",kind="stall"}', values: 1x9 }
      - { series: 'training_step{job="sft",instance="b",run="job",rank="0"}', values: 70x9 }
      - { series: 'training_step{job="sft",instance="b",run="job",rank="1"}', values: 3x9 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertname!="ExporterMissing"} or run_rank:suspect:max)
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="TrainingStalled"}', value: 1 }]

  - name: with no other sign the suspect is the rank that is behind
    interval: 15s
    input_series:
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="stall",severity="critical"}', values: 0x9 }
      - { series: 'training_findings_total{instance="a",run="job",kind="stall"}', values: 1x100 }
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 0x9 }
      - { series: 'training_step{instance="a",run="job",rank="0"}', values: 70x9 }
      - { series: 'training_run_state{instance="b",run="job",state="running"}', values: 0x9 }
      - { series: 'training_step{instance="b",run="job",rank="1"}', values: 69x9 }
      - { series: 'training_run_state{instance="c",run="job",state="running"}', values: 0x9 }
      - { series: 'training_step{instance="c",run="job",rank="2"}', values: 70x9 }
    alert_rule_test:
      - eval_time: 1m
        alertname: TrainingStalled
        exp_alerts:
          - exp_labels: { severity: critical, run: job, kind: stall, episode: "1" }
            exp_annotations:
              summary: "Training has stalled"
              description: "job has stopped making progress. Step 70. Suspect: rank 1 (behind)."
              instance: "b"
              rank: "1"
              host: ""
              runbook_url: "http://127.0.0.1:9400/runbooks#trainingstalled"

  - name: a node that only reads the shared directory neither calls a pushed run stalled nor holds up its end
    interval: 15s
    input_series:
      - { series: 'training_step{instance="a",run="job",rank="0"}', values: 70x9 }
      - { series: 'training_run_state{instance="a",run="job",state="finished"}', values: 1x100 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="job"}', values: 5x9 }
      - { series: 'training_run_state{instance="b",run="job",state="running"}', values: 0x9 }
      - { series: 'training_run_state{instance="b",run="job",state="stalled"}', values: 1x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="b",run="job",kind="stall",severity="critical"}', values: 0x9 }
      - { series: 'training_findings_total{instance="b",run="job",kind="stall"}', values: 1x100 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertname=~"Training.+",alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="TrainingFinished"}', value: 1 }]

  - name: a finding in a directory that every node reads is one alert
    interval: 15s
    input_series:
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="non_finite",severity="critical"}', values: 0x9 }
      - { series: 'training_findings_total{instance="a",run="job",kind="non_finite"}', values: 1x100 }
      - { series: 'training_step{instance="a",run="job"}', values: 70x9 }
      - { series: 'training_loss{instance="a",run="job"}', values: NaN NaN NaN NaN NaN }
      - { series: 'training_last_finding_timestamp_seconds{instance="b",run="job",kind="non_finite",severity="critical"}', values: 1x9 }
      - { series: 'training_findings_total{instance="b",run="job",kind="non_finite"}', values: 1x100 }
      - { series: 'training_step{instance="b",run="job"}', values: 70x9 }
      - { series: 'training_loss{instance="b",run="job"}', values: NaN NaN NaN NaN NaN }
      - { series: 'training_last_finding_timestamp_seconds{instance="c",run="job",kind="non_finite",severity="critical"}', values: 2x9 }
      - { series: 'training_findings_total{instance="c",run="job",kind="non_finite"}', values: 1x100 }
      - { series: 'training_step{instance="c",run="job"}', values: 70x9 }
      - { series: 'training_loss{instance="c",run="job"}', values: NaN NaN NaN NaN NaN }
    alert_rule_test:
      - eval_time: 1m
        alertname: TrainingLossNotFinite
        exp_alerts:
          - exp_labels: { severity: critical, run: job, kind: non_finite, episode: "1" }
            exp_annotations:
              summary: "The loss is NaN or infinite"
              description: "job: non_finite, episode 1. Step 70. Loss NaN."
              instance: "a"
              runbook_url: "http://127.0.0.1:9400/runbooks#traininglossnotfinite"

  - name: a run finishes once, when its last node has, even if that node then goes away
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 0x60 }
      - { series: 'training_run_state{instance="a",run="job",state="finished"}', values: 1x100 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="job"}', values: 0x60 }
      - { series: 'training_run_state{instance="b",run="job",state="running"}', values: 1x3 0x4 stale }
      - { series: 'training_run_state{instance="b",run="job",state="finished"}', values: 0x3 1x4 stale }
      - { series: 'training_end_timestamp_seconds{instance="b",run="job"}', values: _x4 55x4 stale }
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="TrainingFinished",alertstate="firing"})
        eval_time: 45s
        exp_samples: []
      - expr: count by (episode) (ALERTS{alertname="TrainingFinished",alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{episode="55"}', value: 1 }]
      - expr: count by (episode) (ALERTS{alertname="TrainingFinished",alertstate="firing"})
        eval_time: 9m
        exp_samples: [{ labels: '{episode="55"}', value: 1 }]
      - expr: count by (run) (ALERTS{alertname="TrainingFinished",alertstate="firing"})
        eval_time: 11m
        exp_samples: []
      - expr: count by (run) (ALERTS{alertname="TrainingEnded",alertstate="firing"})
        eval_time: 1m
        exp_samples: []

  - name: an end with no known outcome fires, unless another node failed
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 0x9 }
      - { series: 'training_run_state{instance="a",run="job",state="ended"}', values: 1x100 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="job"}', values: 5x9 }
      - { series: 'training_run_state{instance="a",run="crashed",state="running"}', values: 0x9 }
      - { series: 'training_run_state{instance="a",run="crashed",state="ended"}', values: 1x100 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="crashed"}', values: 5x9 }
      - { series: 'training_run_state{instance="b",run="crashed",state="failed"}', values: 1x100 }
      - { series: 'training_end_timestamp_seconds{instance="b",run="crashed"}', values: 4x9 }
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="TrainingEnded",alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{run="job"}', value: 1 }]
      - expr: count by (run) (ALERTS{alertname="TrainingFinished",alertstate="firing"})
        eval_time: 1m
        exp_samples: []

  - name: a stop by hand is said to be one, and is no end of unknown outcome
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 0x4 1x100 }
      - { series: 'training_run_state{instance="a",run="job",state="ended"}', values: 1x4 0x100 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="job"}', values: 5x4 stale }
      - { series: 'training_stop_info{instance="a",run="job",signal="SIGINT"}', values: 1x4 stale }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertname=~"Training.+",alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="TrainingStopped"}', value: 1 }]
      - expr: count(ALERTS{alertname="TrainingEnded"}) or count(ALERTS{alertname="TrainingStopped"}) * 7
        eval_time: 5m
        exp_samples: [{ labels: '{}', value: 7 }]

  - name: a finish with a critical finding says so, and the NaN of the next run of that name is a new alert
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 0x4 1x100 }
      - { series: 'training_run_state{instance="a",run="job",state="finished"}', values: 1x4 0x100 }
      - { series: 'training_run_health{instance="a",run="job"}', values: 2x4 0x4 2x100 }
      - { series: 'training_end_timestamp_seconds{instance="a",run="job"}', values: 5x4 stale }
      - { series: 'training_findings_total{instance="a",run="job",kind="non_finite"}', values: 1x4 0x4 1x100 }
      - { series: 'training_finding_episode{instance="a",run="job",kind="non_finite"}', values: _x10 2x100 }
      - { series: 'training_last_finding_timestamp_seconds{instance="a",run="job",kind="non_finite",severity="critical"}', values: 0x4 _x5 150x100 }
    promql_expr_test:
      - expr: count by (episode) (ALERTS{alertname="TrainingLossNotFinite",alertstate="firing"})
        eval_time: 4m
        exp_samples: [{ labels: '{episode="2"}', value: 1 }]
    alert_rule_test:
      - eval_time: 1m
        alertname: TrainingFinished
        exp_alerts:
          - exp_labels: { severity: info, run: job, episode: "5" }
            exp_annotations:
              summary: "Training finished"
              description: "job finished, with a critical finding. "
              health: "critical"
              instance: "a"
              runbook_url: "http://127.0.0.1:9400/runbooks#trainingfinished"

  - name: the rank that waits least is named across nodes, with its reason, and level ranks are not
    interval: 15s
    input_series:
      - { series: 'training_peer_wait_ratio{instance="a",run="job",rank="0"}', values: 0.6x20 }
      - { series: 'training_peer_wait_ratio{instance="b",run="job",rank="1"}', values: 0.2x20 }
      - { series: 'training_data_wait_ratio{instance="b",run="job",rank="1"}', values: 0.4x20 }
      - { series: 'training_peer_wait_ratio{instance="a",run="level",rank="0"}', values: 0.6x20 }
      - { series: 'training_peer_wait_ratio{instance="b",run="level",rank="1"}', values: 0.5x20 }
    alert_rule_test:
      - eval_time: 3m
        alertname: TrainingStragglerAcrossNodes
        exp_alerts:
          - exp_labels: { severity: warning, instance: b, run: job, rank: "1" }
            exp_annotations:
              summary: One rank holds the other nodes up
              description: "The other ranks of job wait for rank 1. Its data comes late."
              runbook_url: "http://127.0.0.1:9400/runbooks#trainingstraggleracrossnodes"

  - name: a rank over a minute behind fires, while one that is a scrape behind and a resume do not
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 1x100 }
      - { series: 'training_run_state{instance="a",run="level",state="running"}', values: 1x100 }
      - { series: 'training_step{instance="a",run="job",rank="0"}', values: 0+10x20 }
      - { series: 'training_step{instance="a",run="job",rank="1"}', values: 0+10x20 }
      - { series: 'training_step{instance="a",run="job",rank="2"}', values: 0+5x20 }
      - { series: 'training_step{instance="a",run="level",rank="0"}', values: 900+10x4 10+10x15 }
      - { series: 'training_step{instance="a",run="level",rank="1"}', values: 900+10x4 10+10x15 }
      - { series: 'training_step{instance="a",run="level",rank="2"}', values: 890+10x4 0+10x15 }
    promql_expr_test:
      - expr: count by (run, rank) (ALERTS{alertname="TrainingRankBehind",alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: '{run="job",rank="2"}', value: 1 }]

  - name: a finish that was relaunched before any scrape fires, but not if it is old or another node failed
    interval: 15s
    input_series:
      - { series: 'training_run_state{instance="a",run="job",state="running"}', values: 1x100 }
      - { series: 'training_step{instance="a",run="job",rank="0"}', values: 70 3x99 }
      - { series: 'training_earlier_finish_timestamp_seconds{instance="a",run="job"}', values: _ 5x99 }
      - { series: 'training_run_state{instance="a",run="old",state="running"}', values: 1x100 }
      - { series: 'training_earlier_finish_timestamp_seconds{instance="a",run="old"}', values: -700x100 }
      - { series: 'training_run_state{instance="a",run="crashed",state="running"}', values: 1x100 }
      - { series: 'training_earlier_finish_timestamp_seconds{instance="a",run="crashed"}', values: _ 5x99 }
      - { series: 'training_last_finding_timestamp_seconds{instance="b",run="crashed",kind="failure",severity="critical"}', values: _ -60x99 }
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="TrainingFinished",alertstate="firing",run="crashed"})
        eval_time: 9m30s
        exp_samples: []
    alert_rule_test:
      - eval_time: 1m
        alertname: TrainingFinished
        exp_alerts:
          - exp_labels: { severity: info, run: job, episode: "5" }
            exp_annotations:
              summary: "Training finished"
              description: "job finished. "
              health: ""
              instance: "a"
              runbook_url: "http://127.0.0.1:9400/runbooks#trainingfinished"

  - name: files that a pushed run has claimed raise nothing under their own name, unless a job pushes under it
    interval: 15s
    input_series:
      - { series: 'training_claimed_run_info{instance="a",run="out",by="job"}', values: 1x3 stale }
      - { series: 'training_run_state{instance="b",run="out",state="running"}', values: 0x20 }
      - { series: 'training_run_state{instance="b",run="out",state="finished"}', values: 1x20 }
      - { series: 'training_end_timestamp_seconds{instance="b",run="out"}', values: 5x20 }
      - { series: 'training_last_finding_timestamp_seconds{instance="b",run="out",kind="non_finite",severity="critical"}', values: 0x20 }
      - { series: 'training_findings_total{instance="b",run="out",kind="non_finite"}', values: 1x20 }
      - { series: 'training_claimed_run_info{instance="a",run="own",by="job"}', values: 1x20 }
      - { series: 'training_run_state{instance="b",run="own",state="running"}', values: 1x20 }
      - { series: 'training_step{instance="b",run="own",rank="0"}', values: 70x20 }
      - { series: 'training_last_finding_timestamp_seconds{instance="b",run="own",kind="non_finite",severity="critical"}', values: 0x20 }
      - { series: 'training_findings_total{instance="b",run="own",kind="non_finite"}', values: 1x20 }
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname=~"Training.+",alertstate="firing"})
        eval_time: 4m
        exp_samples: [{ labels: '{run="own"}', value: 1 }]
