# Run with `promtool test rules prometheus/tests/*.yml`.
rule_files: [../rules/gpu.yml]
evaluation_interval: 5s

tests:
  - name: 86 °C fires after a minute, while 85 °C and a short peak do not
    interval: 5s
    input_series:
      - { series: 'DCGM_FI_DEV_GPU_TEMP{gpu="0",Hostname="box"}', values: 86x30 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{gpu="1",Hostname="box"}', values: 85x30 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{gpu="2",Hostname="box"}', values: 95x8 70x21 }
    alert_rule_test:
      - { eval_time: 55s, alertname: GpuTemperatureHigh, exp_alerts: [] }
      - eval_time: 1m
        alertname: GpuTemperatureHigh
        exp_alerts:
          - exp_labels: { severity: critical, gpu: "0", Hostname: box }
            exp_annotations:
              summary: A GPU is hotter than 85 °C
              description: GPU 0 on box is at 86 °C.

  - name: 90.1% fires after a minute, while 90% and a short peak do not
    interval: 5s
    input_series:
      - { series: 'DCGM_FI_DEV_FB_USED{gpu="0",Hostname="box"}', values: 9010x30 }
      - { series: 'DCGM_FI_DEV_FB_FREE{gpu="0",Hostname="box"}', values: 990x30 }
      - { series: 'DCGM_FI_DEV_FB_USED{gpu="1",Hostname="box"}', values: 9000x30 }
      - { series: 'DCGM_FI_DEV_FB_FREE{gpu="1",Hostname="box"}', values: 1000x30 }
      - { series: 'DCGM_FI_DEV_FB_USED{gpu="2",Hostname="box"}', values: 9900x8 5000x21 }
      - { series: 'DCGM_FI_DEV_FB_FREE{gpu="2",Hostname="box"}', values: 100x8 5000x21 }
    alert_rule_test:
      - { eval_time: 55s, alertname: GpuMemoryHigh, exp_alerts: [] }
      - eval_time: 1m
        alertname: GpuMemoryHigh
        exp_alerts:
          - exp_labels: { severity: critical, gpu: "0", Hostname: box }
            exp_annotations:
              summary: A GPU's memory is more than 90% full
              description: GPU 0 on box has 90.1% of its memory in use.

  - name: each short name carries its own gauge's value and labels
    interval: 5s
    input_series:
      - { series: 'DCGM_FI_DEV_GPU_UTIL{gpu="0"}', values: 1x2 }
      - { series: 'DCGM_FI_DEV_MEM_COPY_UTIL{gpu="0"}', values: 2x2 }
      - { series: 'DCGM_FI_DEV_GPU_TEMP{gpu="0"}', values: 3x2 }
      - { series: 'DCGM_FI_DEV_POWER_USAGE{gpu="0"}', values: 4x2 }
      - { series: 'DCGM_FI_DEV_FB_FREE{gpu="0"}', values: 5x2 }
      - { series: 'DCGM_FI_DEV_FB_USED{gpu="0"}', values: 6x2 }
    promql_expr_test:
      - expr: '{__name__=~"dcgm_.*"}'
        eval_time: 10s
        exp_samples:
          - { labels: 'dcgm_gpu_utilization{gpu="0"}', value: 1 }
          - { labels: 'dcgm_mem_copy_utilization{gpu="0"}', value: 2 }
          - { labels: 'dcgm_gpu_temp{gpu="0"}', value: 3 }
          - { labels: 'dcgm_power_usage{gpu="0"}', value: 4 }
          - { labels: 'dcgm_fb_free{gpu="0"}', value: 5 }
          - { labels: 'dcgm_fb_used{gpu="0"}', value: 6 }
