# These read dcgm-exporter's names, so they work on its series as well as on trainmon's.
groups:
  - name: gpu-short-names
    rules:
      - record: dcgm_gpu_utilization # percent
        expr: DCGM_FI_DEV_GPU_UTIL
      - record: dcgm_mem_copy_utilization # percent
        expr: DCGM_FI_DEV_MEM_COPY_UTIL
      - record: dcgm_gpu_temp # °C
        expr: DCGM_FI_DEV_GPU_TEMP
      - record: dcgm_power_usage # W
        expr: DCGM_FI_DEV_POWER_USAGE
      - record: dcgm_fb_free # MiB
        expr: DCGM_FI_DEV_FB_FREE
      - record: dcgm_fb_used # MiB
        expr: DCGM_FI_DEV_FB_USED

  # MIG and job labels repeat a GPU's series, so each rule first takes `max by`. `keep_firing_for` makes a
  # value that hovers about its threshold one alert. The relay words a message from `value`, `run` and `host`.
  - name: gpu-alerts
    rules:
      - alert: GpuTemperatureHigh
        expr: max by (instance, Hostname, gpu, UUID) (DCGM_FI_DEV_GPU_TEMP) > 85
        for: 1m # a brief peak is no reason to call anyone
        keep_firing_for: 5m
        labels: { severity: critical }
        annotations:
          summary: A GPU is hotter than 85 °C
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} is at {{ $value }} °C.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gputemperaturehigh
          value: '{{ $value }}'
          run: &run '{{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}{{ . | sortByLabel "run" | first | label "run" }}{{ end }}'

      - record: gpu:memory_used:ratio
        expr: |
          max by (instance, Hostname, gpu, UUID, GPU_I_ID) (
            DCGM_FI_DEV_FB_USED / (DCGM_FI_DEV_FB_USED + DCGM_FI_DEV_FB_FREE)
          )

      - alert: GpuMemoryElevated
        expr: gpu:memory_used:ratio > 0.8
        for: 1m
        keep_firing_for: 5m
        labels: { severity: warning }
        annotations:
          summary: A GPU's memory is more than 80% full
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} has
            {{ $value | humanizePercentage }} of its memory in use.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpumemoryelevated

      - alert: GpuMemoryHigh
        expr: 100 * (gpu:memory_used:ratio > 0.9)
        for: 1m
        keep_firing_for: 5m
        labels: { severity: critical }
        annotations:
          summary: A GPU's memory is more than 90% full
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} has
            {{ $value | printf "%.1f" }}% of its memory in use.{{ with printf
            "topk(1, trainmon_gpu_process_memory_bytes{UUID=%q,user!=''})" $labels.UUID | query }}
            Most is held by {{ . | first | label "process" }}, of the user {{ . | first | label "user" }}.{{ end }}
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpumemoryhigh
          value: '{{ $value | printf "%.1f" }}'
          run: *run

      # How full the GPU would be without PyTorch's cache.
      - record: gpu:memory_pressure:max
        expr: |
          max by (UUID) (
            training_run_gpu_info * on (instance, run, rank) group_left training_gpu_memory_pressure_ratio
          )

      # Alertmanager keeps GpuMemoryHigh out of the chat while this fires, so it starts sooner and ends later.
      - alert: GpuMemoryOnlyCache
        expr: |
          last_over_time(gpu:memory_pressure:max[6m]) < 0.9
          and on (UUID) max_over_time(gpu:memory_used:ratio[6m]) > 0.9
        labels: { severity: warning }
        annotations:
          summary: A full GPU holds mostly cache
          description: >-
            At their peak, tensors take {{ $value | humanizePercentage }} of what {{ $labels.UUID }} can give.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpumemoryonlycache

      # Bits 32, 64 and 128 are heat and the power brake. The power cap is normal at full load.
      - record: gpu:throttled:bool
        expr: |
          max by (instance, gpu, UUID) (
            trainmon_gpu_throttled{reason=~"sw_thermal|hw_thermal|hw_power_brake"}
            or floor((DCGM_FI_DEV_CLOCKS_EVENT_REASONS or DCGM_FI_DEV_CLOCK_THROTTLE_REASONS) / 32) % 8 > bool 0
          )

      - alert: GpuThrottled
        expr: 100 * avg_over_time(gpu:throttled:bool[2m]) > 50
        for: 1m
        keep_firing_for: 5m
        labels: { severity: critical }
        annotations:
          summary: Heat or the power brake is slowing a GPU
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} was throttled for
            {{ $value | printf "%.0f" }}% of the last two minutes.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gputhrottled
          value: '{{ $value | printf "%.0f" }}'
          run: *run
          host: &host '{{ with printf "trainmon_build_info{instance=%q}" $labels.instance | query }}{{ . | first | label "Hostname" }}{{ end }}'

      # dcgm-exporter shows only the last XID, and for ever, so there it is a change that counts.
      - record: gpu:last_xid:info
        expr: |
          count_values by (instance, gpu, UUID) ("xid", DCGM_FI_DEV_XID_ERRORS > 0)
          unless on (instance) trainmon_gpu_expected

      - alert: GpuSeriousXid
        expr: |
          group by (instance, gpu, UUID, xid) (
            time() - last_over_time(trainmon_gpu_last_xid_timestamp_seconds{severity="critical"}[10m]) < 600
            or (
              gpu:last_xid:info{xid=~"46|48|62|64|74|79|95|109|110|119|120|136|140|143|151|155|156|158|171|172"}
              unless last_over_time(gpu:last_xid:info[1h] offset 10m)
            )
          )
        labels: { severity: critical }
        annotations:
          summary: A GPU reported a serious fault
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} reported XID {{ $labels.xid }}.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpuseriousxid
          run: *run
          host: *host

      - alert: GpuNeedsRecovery
        expr: max by (instance, gpu, UUID, action) (trainmon_gpu_recovery_action) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The driver says that a GPU needs recovery
          description: "GPU {{ $labels.gpu }} on {{ $labels.instance }} needs the action {{ $labels.action }}."
          action: "{{ $labels.action }}"
          runbook_url: http://127.0.0.1:9400/runbooks#gpuneedsrecovery

      - alert: GpuMemoryErrors
        expr: max by (instance, Hostname, gpu, UUID) (DCGM_FI_DEV_ECC_DBE_VOL_TOTAL) > 0
        keep_firing_for: 5m
        labels: { severity: critical }
        annotations:
          summary: A GPU has uncorrectable memory errors
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} has had
            {{ $value }} since its driver was loaded.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpumemoryerrors
          value: '{{ $value }}'
          run: *run

      - alert: GpuRemapFailed
        expr: max by (instance, Hostname, gpu, UUID) (DCGM_FI_DEV_ROW_REMAP_FAILURE) > 0
        keep_firing_for: 5m
        labels: { severity: critical }
        annotations:
          summary: A GPU cannot repair its memory
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} failed to remap a faulty row.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpuremapfailed
          run: *run

      # dcgm-exporter just leaves a lost GPU out. ALERTS remembers it until it is back.
      - alert: GpuLost
        expr: |
          group by (instance, gpu, UUID) (trainmon_gpu_up == 0)
          or (
            group by (instance, gpu, UUID) (last_over_time(dcgm_gpu_temp[1m]) or ALERTS{alertname="GpuLost"})
            unless on (instance, gpu) DCGM_FI_DEV_GPU_TEMP
            unless on (instance) trainmon_gpu_expected
            and on (instance) up == 1
          )
        for: 45s
        keep_firing_for: 2m
        labels: { severity: critical }
        annotations:
          summary: A GPU has stopped answering
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} does not answer.
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpulost
          run: *run
          host: *host

      - alert: GpuIdleHoldingMemory
        expr: |
          max by (instance, Hostname, gpu, UUID) (DCGM_FI_DEV_FB_USED) > 1024
          and on (instance, gpu) DCGM_FI_DEV_GPU_UTIL == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: An idle GPU holds memory
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} holds {{ $value }} MiB
            and has done nothing for half an hour.{{ with printf
            "topk(1, trainmon_gpu_process_memory_bytes{UUID=%q,user!=''})" $labels.UUID | query }}
            Most is held by {{ . | first | label "process" }}, of the user {{ . | first | label "user" }}.{{ end }}
            {{ with printf "training_run_gpu_info{UUID=%q}" $labels.UUID | query }}It serves {{ . | sortByLabel "run" | first | label "run" }}.{{ end }}
          runbook_url: http://127.0.0.1:9400/runbooks#gpuidleholdingmemory

      # The ranks of a run wait for the slowest, so their speeds are equal and only the clock tells.
      - record: run_gpu:busy_clock:mhz
        expr: |
          group by (run, rank, UUID) (training_run_gpu_info)
          * on (UUID) group_left (instance, Hostname, gpu, modelName) topk by (UUID) (
            1, DCGM_FI_DEV_SM_CLOCK and on (UUID) DCGM_FI_DEV_GPU_UTIL > 50
          )

      - alert: GpuSlowerThanPeers
        expr: |
          run_gpu:busy_clock:mhz
          / on (run, modelName) group_left quantile by (run, modelName) (0.5, run_gpu:busy_clock:mhz) < 0.8
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A GPU runs slower than its peers
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} runs at
            {{ $value | humanizePercentage }} of the usual clock in {{ $labels.run }}.
          runbook_url: http://127.0.0.1:9400/runbooks#gpuslowerthanpeers
