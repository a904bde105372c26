# The exporter sees every step and raises findings; these rules turn them into alerts. A run may span many
# exporters, so its alerts carry `run` and no `instance`, and annotations say which exporter and rank to ask.
groups:
  - name: training-alerts
    rules:
      # The ranks of runs that an exporter follows. A step sent in the Pushgateway's way has a job of its own.
      - record: run_rank:step:followed
        expr: training_step{rank!=""} and on (job, instance, run) training_run_state

      # A pushed run's files, under the name that they have on nodes which only read the shared directory.
      - record: run:claimed:info
        expr: group by (run) (last_over_time(training_claimed_run_info[10m])) unless on (run) run_rank:step:followed

      # The exporters whose word on a run's state counts: those that ranks push to, or else all that read its files.
      - record: instance_run:witness:info
        expr: |
          group by (instance, run) (
            run_rank:step:followed
            or (training_run_state{state="running"} unless on (run) run_rank:step:followed)
          )
          unless on (run) run:claimed:info

      - record: run:failure_timestamp_seconds:min
        expr: |
          min by (run) (training_end_timestamp_seconds and on (instance, run) training_run_state{state="failed"} == 1)

      # Nodes that have stood still since another node failed, and for how long. What they report is no news.
      - record: instance_run:aftermath_seconds:max
        expr: |
          group by (instance, run) (
            max by (instance, run) (training_last_progress_timestamp_seconds)
            < on (run) group_left run:failure_timestamp_seconds:min + 60
          )
          * on (run) group_left () (time() - run:failure_timestamp_seconds:min)

      # A finding counts while it is active, and for ten minutes after it was raised: so one that came and went
      # between two scrapes alerts, and an old one does not. `last_over_time` bridges an exporter's restart.
      - record: instance_run:finding_timestamp_seconds:current
        expr: |
          (
            last_over_time(training_last_finding_timestamp_seconds[10m]) > time() - 600
            or (
              topk by (instance, run, kind) (1, last_over_time(training_last_finding_timestamp_seconds{kind!="failure"}[2m]))
              and on (instance, run, kind) last_over_time(training_finding_active[2m]) == 1
            )
          )
          unless (
            training_last_finding_timestamp_seconds{kind="stall"} unless on (instance, run) instance_run:witness:info
          )
          unless (
            training_last_finding_timestamp_seconds{kind="stall"} and on (instance, run) instance_run:aftermath_seconds:max
          )
          unless (
            training_last_finding_timestamp_seconds{kind="failure"}
            and on (instance, run) instance_run:aftermath_seconds:max >= 600
          )
          unless on (run) run:claimed:info

      # The numbers go on when a new run takes an earlier one's name, so that its first NaN is a new alert.
      - record: run:findings:max
        expr: max by (run, kind) (training_finding_episode or training_findings_total > 0)

      # Its number becomes a label, so that a second crash is a second alert. The severity is the finding's own.
      - record: run:finding:episode
        expr: |
          group by (run, kind, severity) (instance_run:finding_timestamp_seconds:current)
          * on (run, kind) group_left max_over_time(run:findings:max[10m])

      - record: run:step:median
        expr: quantile by (run) (0.5, run_rank:step:followed)

      # The rank that differs from most on the most telling sign, or else one that is behind.
      - record: run_rank:suspect:max
        expr: |
          topk by (run) (1,
            (
              training_rank_sign and on (run, sign) (
                count by (run, sign) (training_rank_sign) <= on (run) group_left count by (run) (run_rank:step:followed) / 2
              )
            )
            or on (run) 0 * (run_rank:step:followed < on (run) group_left run:step:median)
          )

      # When one node fails, the others lose their connection or are stopped. Those causes come last.
      - record: run:cause:info
        expr: |
          topk by (run) (1, training_failure_info{cause!~"none|nccl_timeout|nccl_network|rendezvous|preempted"})
          or on (run) topk by (run) (1, training_failure_info{cause!="none"})

      # The offset is one scrape, in which every node is heard before the cause is named.
      - alert: TrainingFailed
        expr: run:finding:episode{kind="failure"} offset 5s
        labels: &episode { episode: "{{ $value }}" }
        annotations:
          summary: Training failed
          description: >-
            {{ $labels.run }} failed{{ with printf `run:cause:info{run=%q}` $labels.run | query }}: {{ . | first | label "cause" }}{{ end }}.
            {{ with printf `max(training_step{run=%q} and on (run) run:failure_timestamp_seconds:min)`
            $labels.run | query }}Step {{ . | first | value | printf "%.0f" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#trainingfailed
          instance: >-
            {{ with printf `run:cause:info{run=%q} or on (run)
            bottomk(1, instance_run:finding_timestamp_seconds:current{run=%[1]q,kind="failure"})`
            $labels.run | query }}{{ . | first | label "instance" }}{{ end }}
          cause: '{{ with printf `run:cause:info{run=%q}` $labels.run | query }}{{ . | first | label "cause" }}{{ end }}'

      - alert: TrainingStalled
        expr: run:finding:episode{kind="stall"}
        labels: *episode
        annotations:
          summary: Training has stalled
          description: >-
            {{ $labels.run }} has stopped making progress.
            {{ with printf `max(training_step{run=%q})` $labels.run | query }}Step {{ . | first | value | printf "%.0f" }}.{{ end }}
            {{ with printf `run_rank:suspect:max{run=%q}` $labels.run | query }}Suspect:
            rank {{ . | first | label "rank" }} ({{ or (. | first | label "sign") "behind" }}).{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#trainingstalled
          instance: >-
            {{ with printf `run_rank:suspect:max{run=%q} or on (run)
            bottomk(1, instance_run:finding_timestamp_seconds:current{run=%[1]q,kind="stall"})`
            $labels.run | query }}{{ . | first | label "instance" }}{{ end }}
          rank: '{{ with printf `run_rank:suspect:max{run=%q}` $labels.run | query }}{{ . | first | label "rank" }}{{ end }}'
          host: >-
            {{ with printf `trainmon_build_info and on (instance) run_rank:suspect:max{run=%q}`
            $labels.run | query }}{{ . | first | label "Hostname" }}{{ end }}

      - alert: TrainingLossNotFinite
        expr: run:finding:episode{kind="non_finite"}
        labels: *episode
        annotations:
          summary: The loss is NaN or infinite
          description: &finding >-
            {{ $labels.run }}: {{ $labels.kind }}, episode {{ $value }}.
            {{ with printf `max(training_step{run=%q})` $labels.run | query }}Step {{ . | first | value | printf "%.0f" }}.{{ end }}
            {{ with printf `max(training_loss{run=%q})` $labels.run | query }}Loss {{ . | first | value | printf "%.4g" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#traininglossnotfinite
          instance: &first-to-see >-
            {{ with printf `bottomk(1, instance_run:finding_timestamp_seconds:current{run=%q,kind=%q,severity=%q})`
            $labels.run $labels.kind $labels.severity | query }}{{ . | first | label "instance" }}{{ end }}

      - alert: TrainingLossCollapsed
        expr: run:finding:episode{kind="collapse"}
        labels: *episode
        annotations:
          summary: The loss is stuck at 0
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#traininglosscollapsed
          instance: *first-to-see

      - alert: TrainingDiverged
        expr: run:finding:episode{kind="divergence"}
        labels: *episode
        annotations:
          summary: Training has diverged
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingdiverged
          instance: *first-to-see

      - alert: TrainingLossSpike
        expr: run:finding:episode{kind="spike"}
        labels: *episode
        annotations:
          summary: The loss spiked
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#traininglossspike
          instance: *first-to-see

      - alert: TrainingPlateau
        expr: run:finding:episode{kind="plateau"}
        labels: *episode
        annotations:
          summary: The loss has stopped falling
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingplateau
          instance: *first-to-see

      - alert: TrainingOverfitting
        expr: run:finding:episode{kind="overfitting"}
        labels: *episode
        annotations:
          summary: The model is overfitting
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingoverfitting
          instance: *first-to-see

      - alert: TrainingGradientExplosion
        expr: run:finding:episode{kind="gradient_explosion"}
        labels: *episode
        annotations:
          summary: Gradients are exploding
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#traininggradientexplosion
          instance: *first-to-see

      - alert: TrainingGradientVanishing
        expr: run:finding:episode{kind="gradient_vanishing"}
        labels: *episode
        annotations:
          summary: Gradients are vanishing
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#traininggradientvanishing
          instance: *first-to-see

      - alert: TrainingRewardCollapsed
        expr: run:finding:episode{kind="reward_collapse"}
        labels: *episode
        annotations:
          summary: The reward has collapsed
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingrewardcollapsed
          instance: *first-to-see

      - alert: TrainingNotLearning
        expr: run:finding:episode{kind="no_learning"}
        labels: *episode
        annotations:
          summary: The policy is learning nothing
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingnotlearning
          instance: *first-to-see

      - alert: TrainingAnswersTruncated
        expr: run:finding:episode{kind="truncation"}
        labels: *episode
        annotations:
          summary: Most answers are cut off
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#traininganswerstruncated
          instance: *first-to-see

      - alert: TrainingKlExplosion
        expr: run:finding:episode{kind="kl_explosion"}
        labels: *episode
        annotations:
          summary: The policy has drifted far from its reference
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingklexplosion
          instance: *first-to-see

      - alert: TrainingSlowdown
        expr: run:finding:episode{kind="slowdown"}
        labels: *episode
        annotations:
          summary: Training has slowed down
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingslowdown
          instance: *first-to-see

      - alert: TrainingWaitsForData
        expr: run:finding:episode{kind="data_wait"}
        labels: *episode
        annotations:
          summary: Training waits for data
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingwaitsfordata
          instance: *first-to-see

      - alert: TrainingGpuUnused
        expr: run:finding:episode{kind="gpu_unused"}
        labels: *episode
        annotations:
          summary: A run is not using its GPUs
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#traininggpuunused
          instance: *first-to-see

      - alert: TrainingStraggler
        expr: run:finding:episode{kind="straggler"}
        labels: *episode
        annotations:
          summary: One rank holds the others up
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingstraggler
          instance: *first-to-see

      - alert: TrainingMemoryGrowth
        expr: run:finding:episode{kind="memory_growth"}
        labels: *episode
        annotations:
          summary: Memory is running out
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingmemorygrowth
          instance: *first-to-see

      - alert: TrainingDiskFilling
        expr: run:finding:episode{kind="disk_filling"}
        labels: *episode
        annotations:
          summary: The disk is filling up
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingdiskfilling
          instance: *first-to-see

      - alert: TrainingSharedLogdir
        expr: run:finding:episode{kind="shared_logdir"}
        labels: *episode
        annotations:
          summary: Two jobs pass for one run
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingsharedlogdir
          instance: *first-to-see

      - alert: TrainingCustomAlert
        expr: run:finding:episode{kind="custom"}
        labels: *episode
        annotations:
          summary: A message from your training code
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingcustomalert
          instance: *first-to-see

      - alert: TrainingMemoryGuard
        expr: run:finding:episode{kind="guard"}
        labels: *episode
        annotations:
          summary: The memory guard stepped in
          description: *finding
          runbook_url: http://127.0.0.1:9400/runbooks#trainingmemoryguard
          instance: *first-to-see

      # A run is over when the last of its nodes is.
      - record: run:end_timestamp_seconds:max
        expr: |
          max by (run, state) (
            (training_run_state{state=~"finished|ended"} == 1)
            * on (instance, run) group_left training_end_timestamp_seconds
            and on (instance, run) instance_run:witness:info
          )
          unless on (run) (
            training_run_state{state=~"running|paused|stalled"} == 1 and on (instance, run) instance_run:witness:info
          )
          unless on (run) run:failure_timestamp_seconds:min > time() - 600

      # A run that was launched again at once may never have been scraped as finished. It has not if a node failed.
      - record: run:finish_timestamp_seconds:max
        expr: |
          max by (run) (run:end_timestamp_seconds:max{state="finished"})
          or (
            max by (run) (training_earlier_finish_timestamp_seconds and on (instance, run) instance_run:witness:info)
            unless on (run) (
              training_last_finding_timestamp_seconds{kind="failure"}
              > on (run) group_left max by (run) (training_earlier_finish_timestamp_seconds) - 600
              unless on (instance, run) training_earlier_finish_timestamp_seconds > time() - 600
            )
          )

      - alert: TrainingFinished
        expr: |
          max_over_time(run:finish_timestamp_seconds:max[10m]) > time() - 600
          unless on (run) run:end_timestamp_seconds:max{state="ended"}
        labels: &end { severity: info, episode: '{{ $value | printf "%.0f" }}' }
        annotations:
          summary: Training finished
          description: >-
            {{ $labels.run }} finished{{ with printf `training_run_health{run=%q} == 2 and on (instance, run)
            training_run_state{state="finished"} == 1` $labels.run | query }}, with a critical finding{{ end }}.
            {{ with printf `max(training_step{run=%q} and on (run) training_end_timestamp_seconds)`
            $labels.run | query }}Step {{ . | first | value | printf "%.0f" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#trainingfinished
          health: >-
            {{ with printf `training_run_health{run=%q} == 2 and on (instance, run)
            training_run_state{state="finished"} == 1` $labels.run | query }}critical{{ end }}
          instance: &last-to-end >-
            {{ with printf `topk(1, (training_end_timestamp_seconds{run=%q} or training_earlier_finish_timestamp_seconds{run=%[1]q})
            and on (instance, run) instance_run:witness:info)
            or on (run) topk(1, last_over_time(training_end_timestamp_seconds{run=%[1]q}[10m]))`
            $labels.run | query }}{{ . | first | label "instance" }}{{ end }}

      - record: run:stop_timestamp_seconds:max
        expr: max by (run) (run:end_timestamp_seconds:max{state="ended"} and on (run) training_stop_info)

      - alert: TrainingStopped
        expr: max_over_time(run:stop_timestamp_seconds:max[10m]) > time() - 600
        labels: *end
        annotations:
          summary: Training was stopped
          description: >-
            {{ $labels.run }} was stopped.
            {{ with printf `max(training_step{run=%q} and on (run) training_stop_info)`
            $labels.run | query }}Step {{ . | first | value | printf "%.0f" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#trainingstopped
          instance: *last-to-end

      - alert: TrainingEnded
        expr: |
          max by (run) (
            max_over_time(run:end_timestamp_seconds:max{state="ended"}[10m])
            unless on (run) (
              max_over_time(run:stop_timestamp_seconds:max[10m])
              >= on (run) max_over_time(run:end_timestamp_seconds:max{state="ended"}[10m])
            )
          ) > time() - 600
        labels: *end
        annotations:
          summary: Training ended, outcome unknown
          description: >-
            {{ $labels.run }} is over or hung, and nothing can tell which.
            {{ with printf `max(training_step{run=%q})` $labels.run | query }}Step {{ . | first | value | printf "%.0f" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#trainingended
          instance: *last-to-end

      # An exporter compares only its own ranks. The slow rank of a synchronous job is the one that waits least for the others.
      - alert: TrainingStragglerAcrossNodes
        expr: |
          max by (instance, run, rank) (
            quantile by (run) (0.75, training_peer_wait_ratio) - on (run) group_right bottomk by (run) (1, training_peer_wait_ratio)
          ) > 0.15
          and on (run) count by (run) (group by (instance, run) (training_peer_wait_ratio)) > 1
          unless on (run) training_finding_active{kind="straggler"} == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: One rank holds the other nodes up
          description: >-
            The other ranks of {{ $labels.run }} wait for rank {{ $labels.rank }}.
            {{ with printf `training_data_wait_ratio{run=%q,rank=%q} > 0.15` $labels.run $labels.rank | query }}Its data comes late.{{
            else }}{{ with printf `ALERTS{alertname=~"GpuSlowerThanPeers|GpuThrottled"} and on (UUID) training_run_gpu_info{run=%q,rank=%q}`
            $labels.run $labels.rank | query }}Its GPU is slow.{{ else }}Its own work on the host takes longer.{{ end }}{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#trainingstraggleracrossnodes

      # Ranks that do not wait for each other drift apart.
      # Nodes are scraped at different moments, so a rank is compared with where the others were a minute ago.
      - alert: TrainingRankBehind
        expr: |
          max by (instance, run, rank) (
            bottomk by (run) (1,
              (run_rank:step:followed < on (run) group_left run:step:median offset 1m)
              < on (run) group_left run:step:median
              and on (instance, run) training_run_state{state="running"} == 1
            )
          )
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A rank is behind the others
          description: >-
            Rank {{ $labels.rank }} of {{ $labels.run }} is at step {{ $value | printf "%.0f" }},
            more than a minute behind the others.
          runbook_url: http://127.0.0.1:9400/runbooks#trainingrankbehind

      - record: instance_run:live:info
        expr: |
          instance_run:witness:info and on (instance, run) training_run_state{state=~"running|paused|stalled"} == 1

      # Ties those two causes to their run, so that Alertmanager can silence the stall that follows.
      - alert: TrainingCutOff
        expr: |
          group by (run) (
            (last_over_time(instance_run:live:info[30m]) and on (instance) ALERTS{alertname="ExporterDown",alertstate="firing"})
            or (training_run_gpu_info and on (UUID) ALERTS{alertname="GpuLost",alertstate="firing"})
          )
        labels: { severity: warning }
        annotations:
          summary: A run has lost an exporter or a GPU
          description: >-
            {{ $labels.run }} ran on a host whose exporter is down, or on a GPU that is lost.
          runbook_url: http://127.0.0.1:9400/runbooks#trainingcutoff
