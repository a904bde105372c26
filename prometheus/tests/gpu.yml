# Run with `promtool test rules prometheus/tests/*.yml`. The clock starts at 0, and a value lasts 15 s.
rule_files: [../rules/gpu.yml, ../rules/monitor.yml, ../rules/training.yml]
evaluation_interval: 15s
group_eval_order: [gpu-short-names, gpu-alerts, monitor-alerts, training-alerts]

tests:
  - name: 86 °C fires after a minute, once for all MIG instances, while 85 °C and a short peak do not
    interval: 15s
    input_series:
      - { series: 'DCGM_FI_DEV_GPU_TEMP{instance="a",gpu="0",UUID="U0",Hostname="box",GPU_I_ID="1"}', values: 86x9 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{instance="a",gpu="0",UUID="U0",Hostname="box",GPU_I_ID="2"}', values: 86x9 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{instance="a",gpu="1",UUID="U1"}', values: 85x9 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{instance="a",gpu="2",UUID="U2"}', values: 95x2 70x6 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="0",UUID="U0"}', values: 1x200 }
    promql_expr_test:
      - expr: count by (gpu) (ALERTS{alertname="GpuTemperatureHigh",alertstate="firing"})
        eval_time: 45s
        exp_samples: []
    alert_rule_test:
      - eval_time: 1m
        alertname: GpuTemperatureHigh
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, gpu: "0", UUID: U0, Hostname: box }
            exp_annotations:
              summary: "A GPU is hotter than 85 °C"
              description: "GPU 0 on box is at 86 °C. It serves job."
              value: "86"
              run: "job"
              runbook_url: "http://127.0.0.1:9400/runbooks#gputemperaturehigh"

  - name: 90.1% and 80.1% fire after a minute, while 90%, 80% and a short peak do not
    interval: 15s
    input_series:
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="0",UUID="U0",Hostname="box"}', values: 9010x9 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="0",UUID="U0",Hostname="box"}', values: 990x9 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="1",UUID="U1"}', values: 9000x9 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="1",UUID="U1"}', values: 1000x9 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="2",UUID="U2"}', values: 9900x2 5000x6 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="2",UUID="U2"}', values: 100x2 5000x6 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="3",UUID="U3"}', values: 8010x9 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="3",UUID="U3"}', values: 1990x9 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="4",UUID="U4"}', values: 8000x9 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="4",UUID="U4"}', values: 2000x9 }
    promql_expr_test:
      - expr: count by (gpu) (ALERTS{alertname="GpuMemoryHigh",alertstate="firing"})
        eval_time: 45s
        exp_samples: []
      - expr: count by (gpu) (ALERTS{alertname="GpuMemoryElevated",alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - { labels: '{gpu="0"}', value: 1 }
          - { labels: '{gpu="1"}', value: 1 }
          - { labels: '{gpu="3"}', value: 1 }
    alert_rule_test:
      - eval_time: 1m
        alertname: GpuMemoryHigh
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, gpu: "0", UUID: U0, Hostname: box }
            exp_annotations:
              summary: "A GPU's memory is more than 90% full"
              description: "GPU 0 on box has 90.1% of its memory in use. "
              value: "90.1"
              run: ""
              runbook_url: "http://127.0.0.1:9400/runbooks#gpumemoryhigh"

  - name: a full GPU is only cache while the pressure is low, and until its own alert has ended
    interval: 15s
    input_series:
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="0",UUID="U0"}', values: 95x8 1x40 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="0",UUID="U0"}', values: 5x8 99x40 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="1",UUID="U1"}', values: 95x48 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="1",UUID="U1"}', values: 5x48 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="2",UUID="U2"}', values: 95x48 }
      - { series: 'DCGM_FI_DEV_FB_FREE{instance="a",gpu="2",UUID="U2"}', values: 5x48 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="0",UUID="U0"}', values: 1x8 stale }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="1",UUID="U1"}', values: 1x200 }
      - { series: 'training_gpu_memory_pressure_ratio{instance="a",run="job",rank="0"}', values: 0.5x8 stale }
      - { series: 'training_gpu_memory_pressure_ratio{instance="a",run="job",rank="1"}', values: 0.5x4 0.93x44 }
    promql_expr_test:
      - expr: count by (gpu) (ALERTS{alertname="GpuMemoryHigh",alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{gpu="0"}', value: 1 }
          - { labels: '{gpu="1"}', value: 1 }
          - { labels: '{gpu="2"}', value: 1 }
      - expr: count by (UUID) (ALERTS{alertname="GpuMemoryOnlyCache",alertstate="firing"})
        eval_time: 2m
        exp_samples: [{ labels: '{UUID="U0"}', value: 1 }]
      - expr: count by (gpu) (ALERTS{alertname="GpuMemoryHigh",alertstate="firing"})
        eval_time: 7m30s
        exp_samples:
          - { labels: '{gpu="1"}', value: 1 }
          - { labels: '{gpu="2"}', value: 1 }
      - expr: count by (UUID) (ALERTS{alertname="GpuMemoryOnlyCache",alertstate="firing"})
        eval_time: 7m30s
        exp_samples: [{ labels: '{UUID="U0"}', value: 1 }]
      - expr: count by (UUID) (ALERTS{alertname="GpuMemoryOnlyCache",alertstate="firing"})
        eval_time: 9m
        exp_samples: []

  - name: heat and the power brake fire from either exporter's series, while the power cap and a blip do not
    interval: 15s
    input_series:
      - { series: 'trainmon_gpu_throttled{instance="a",gpu="0",UUID="U0",reason="hw_thermal"}', values: 1x12 }
      - { series: 'trainmon_gpu_throttled{instance="a",gpu="1",UUID="U1",reason="power_cap"}', values: 1x12 }
      - { series: 'DCGM_FI_DEV_CLOCKS_EVENT_REASONS{instance="a",gpu="2",UUID="U2"}', values: 132x12 }
      - { series: 'DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{instance="a",gpu="3",UUID="U3"}', values: 32x12 }
      - { series: 'DCGM_FI_DEV_CLOCKS_EVENT_REASONS{instance="a",gpu="4",UUID="U4"}', values: 268x12 }
      - { series: 'DCGM_FI_DEV_CLOCKS_EVENT_REASONS{instance="a",gpu="5",UUID="U5"}', values: 0x4 64 0x7 }
    promql_expr_test:
      - expr: count by (gpu) (ALERTS{alertname="GpuThrottled",alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{gpu="0"}', value: 1 }
          - { labels: '{gpu="2"}', value: 1 }
          - { labels: '{gpu="3"}', value: 1 }

  - name: a new serious XID fires for ten minutes, and an old or a harmless one does not
    interval: 15s
    input_series:
      - { series: 'trainmon_gpu_last_xid_timestamp_seconds{instance="a",gpu="0",UUID="U0",xid="79",severity="critical"}', values: 0x60 }
      - { series: 'trainmon_gpu_last_xid_timestamp_seconds{instance="a",gpu="1",UUID="U1",xid="13",severity="warning"}', values: 0x60 }
      - { series: 'trainmon_gpu_last_xid_timestamp_seconds{instance="a",gpu="2",UUID="U2",xid="48",severity="critical"}', values: -700x60 }
      - { series: 'DCGM_FI_DEV_XID_ERRORS{instance="a",gpu="2",UUID="U2"}', values: 48x60 }
      - { series: 'trainmon_gpu_expected{instance="a"}', values: 1x60 }
      - { series: 'DCGM_FI_DEV_XID_ERRORS{instance="dcgm",gpu="3"}', values: 0 0 48x58 }
      - { series: 'DCGM_FI_DEV_XID_ERRORS{instance="dcgm",gpu="4"}', values: 0 0 43x58 }
    promql_expr_test:
      - expr: count by (gpu, xid) (ALERTS{alertname="GpuSeriousXid",alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - { labels: '{gpu="0",xid="79"}', value: 1 }
          - { labels: '{gpu="3",xid="48"}', value: 1 }
      - expr: count by (gpu) (ALERTS{alertname="GpuSeriousXid",alertstate="firing"})
        eval_time: 11m
        exp_samples: []

  - name: a recovery action fires, and the action none does not
    interval: 15s
    input_series:
      - { series: 'trainmon_gpu_recovery_action{instance="a",gpu="0",UUID="U0",action="none"}', values: 0x9 }
      - { series: 'trainmon_gpu_recovery_action{instance="a",gpu="1",UUID="U1",action="reboot"}', values: 2x9 }
    promql_expr_test:
      - expr: count by (gpu, action) (ALERTS{alertname="GpuNeedsRecovery",alertstate="firing"})
        eval_time: 2m
        exp_samples: [{ labels: '{gpu="1",action="reboot"}', value: 1 }]

  - name: uncorrectable errors and a failed remap fire, while corrected ones and a pending remap do not
    interval: 15s
    input_series:
      - { series: 'DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{instance="a",gpu="0",UUID="U0"}', values: 2x2 }
      - { series: 'DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{instance="a",gpu="1",UUID="U1"}', values: 0x2 }
      - { series: 'DCGM_FI_DEV_ECC_SBE_VOL_TOTAL{instance="a",gpu="1",UUID="U1"}', values: 9x2 }
      - { series: 'DCGM_FI_DEV_ECC_DBE_AGG_TOTAL{instance="a",gpu="1",UUID="U1"}', values: 1x2 }
      - { series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{instance="a",gpu="2",UUID="U2"}', values: 1x2 }
      - { series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{instance="a",gpu="1",UUID="U1"}', values: 0x2 }
      - { series: 'DCGM_FI_DEV_ROW_REMAP_PENDING{instance="a",gpu="1",UUID="U1"}', values: 1x2 }
    promql_expr_test:
      - expr: count by (gpu) (ALERTS{alertname="GpuMemoryErrors",alertstate="firing"})
        eval_time: 15s
        exp_samples: [{ labels: '{gpu="0"}', value: 1 }]
      - expr: count by (gpu) (ALERTS{alertname="GpuRemapFailed",alertstate="firing"})
        eval_time: 15s
        exp_samples: [{ labels: '{gpu="2"}', value: 1 }]

  - name: a GPU is lost until it is back, on either exporter, and a missed poll or a dead exporter loses none
    interval: 15s
    input_series:
      - { series: 'trainmon_gpu_up{instance="a",gpu="0",UUID="U0"}', values: 1 0x99 }
      - { series: 'trainmon_gpu_up{instance="a",gpu="1",UUID="U1"}', values: 1 0 0 1x97 }
      - { series: 'trainmon_gpu_expected{instance="a"}', values: 1x100 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="0",UUID="U0"}', values: 1x200 }
      - { series: 'training_run_gpu_info{instance="a",run="other",rank="1",UUID="U1"}', values: 1x200 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{instance="dcgm",gpu="2"}', values: 50 50 stale _x77 50x20 }
      - { series: 'up{instance="dcgm"}', values: 1x100 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{instance="dead",gpu="3"}', values: 50 50 stale }
      - { series: 'up{instance="dead"}', values: 1 1 0x98 }
    promql_expr_test:
      - expr: count by (gpu) (ALERTS{alertname="GpuLost",alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{gpu="0"}', value: 1 }
          - { labels: '{gpu="2"}', value: 1 }
      - expr: count by (gpu) (ALERTS{alertname="GpuLost",alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - { labels: '{gpu="0"}', value: 1 }
          - { labels: '{gpu="2"}', value: 1 }
      - expr: count by (gpu) (ALERTS{alertname="GpuLost",alertstate="firing"})
        eval_time: 23m
        exp_samples: [{ labels: '{gpu="0"}', value: 1 }]
      - expr: count by (run) (ALERTS{alertname="TrainingCutOff",alertstate="firing"})
        eval_time: 2m
        exp_samples: [{ labels: '{run="job"}', value: 1 }]

  - name: memory on a GPU that has idled for half an hour fires, but not a little of it, nor after a moment of work
    interval: 15s
    input_series:
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="0",UUID="U0"}', values: 9000x125 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="0",UUID="U0"}', values: 0x125 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="1",UUID="U1"}', values: 500x125 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="1",UUID="U1"}', values: 0x125 }
      - { series: 'DCGM_FI_DEV_FB_USED{instance="a",gpu="2",UUID="U2"}', values: 9000x125 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="2",UUID="U2"}', values: 0x60 30 0x63 }
      - { series: 'trainmon_gpu_process_memory_bytes{instance="a",gpu="0",UUID="U0",process="ipykernel",user="alice"}', values: 9e9x125 }
      - { series: 'trainmon_gpu_process_memory_bytes{instance="a",gpu="0",UUID="U0",process="Xorg",user="gdm"}', values: 4e6x125 }
    alert_rule_test:
      - alertname: GpuIdleHoldingMemory
        eval_time: 31m
        exp_alerts:
          - exp_labels: { instance: a, gpu: "0", UUID: U0, severity: warning }
            exp_annotations:
              summary: An idle GPU holds memory
              description: "GPU 0 on a holds 9000 MiB and has done nothing for half an hour. Most is held by ipykernel, of the user alice. "
              runbook_url: http://127.0.0.1:9400/runbooks#gpuidleholdingmemory
    promql_expr_test:
      - expr: count by (gpu) (ALERTS{alertname="GpuIdleHoldingMemory",alertstate="firing"})
        eval_time: 31m
        exp_samples: [{ labels: '{gpu="0"}', value: 1 }]

  - name: a busy GPU at 75% of the usual clock fires, while one at 85%, an idle one and another model do not
    interval: 15s
    input_series:
      - { series: 'DCGM_FI_DEV_SM_CLOCK{instance="a",gpu="0",UUID="U0",modelName="H"}', values: 2000x12 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="0",UUID="U0"}', values: 99x12 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="0",UUID="U0"}', values: 1x200 }
      - { series: 'DCGM_FI_DEV_SM_CLOCK{instance="a",gpu="1",UUID="U1",modelName="H"}', values: 2000x12 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="1",UUID="U1"}', values: 99x12 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="1",UUID="U1"}', values: 1x200 }
      - { series: 'DCGM_FI_DEV_SM_CLOCK{instance="a",gpu="2",UUID="U2",modelName="H"}', values: 2000x12 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="2",UUID="U2"}', values: 99x12 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="2",UUID="U2"}', values: 1x200 }
      - { series: 'DCGM_FI_DEV_SM_CLOCK{instance="a",gpu="3",UUID="U3",modelName="H"}', values: 1500x12 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="3",UUID="U3"}', values: 99x12 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="3",UUID="U3"}', values: 1x200 }
      - { series: 'DCGM_FI_DEV_SM_CLOCK{instance="a",gpu="4",UUID="U4",modelName="H"}', values: 1700x12 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="4",UUID="U4"}', values: 99x12 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="4",UUID="U4"}', values: 1x200 }
      - { series: 'DCGM_FI_DEV_SM_CLOCK{instance="a",gpu="5",UUID="U5",modelName="H"}', values: 300x12 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="5",UUID="U5"}', values: 0x12 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="5",UUID="U5"}', values: 1x200 }
      - { series: 'DCGM_FI_DEV_SM_CLOCK{instance="a",gpu="6",UUID="U6",modelName="A"}', values: 1400x12 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a",gpu="6",UUID="U6"}', values: 99x12 }
      - { series: 'training_run_gpu_info{instance="a",run="job",rank="6",UUID="U6"}', values: 1x200 }
    promql_expr_test:
      - expr: count by (run, rank, gpu) (ALERTS{alertname="GpuSlowerThanPeers",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{run="job",rank="3",gpu="3"}', value: 1 }]

  - name: each short name carries its own gauge's value and labels
    interval: 15s
    input_series:
      - { series: 'DCGM_FI_DEV_GPU_UTIL{gpu="0"}', values: 1x2 }
      - { series: 'DCGM_FI_DEV_MEM_COPY_UTIL{gpu="0"}', values: 2x2 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{gpu="0"}', values: 3x2 }
      - { series: 'DCGM_FI_DEV_POWER_USAGE{gpu="0"}', values: 4x2 }
      - { series: 'DCGM_FI_DEV_FB_FREE{gpu="0"}', values: 5x2 }
      - { series: 'DCGM_FI_DEV_FB_USED{gpu="0"}', values: 6x2 }
    promql_expr_test:
      - expr: '{__name__=~"dcgm_.*"}'
        eval_time: 15s
        exp_samples:
          - { labels: 'dcgm_gpu_utilization{gpu="0"}', value: 1 }
          - { labels: 'dcgm_mem_copy_utilization{gpu="0"}', value: 2 }
          - { labels: 'dcgm_gpu_temp{gpu="0"}', value: 3 }
          - { labels: 'dcgm_power_usage{gpu="0"}', value: 4 }
          - { labels: 'dcgm_fb_free{gpu="0"}', value: 5 }
          - { labels: 'dcgm_fb_used{gpu="0"}', value: 6 }
