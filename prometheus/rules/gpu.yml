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

  - name: gpu-alerts
    rules:
      - alert: GpuTemperatureHigh
        expr: DCGM_FI_DEV_GPU_TEMP > 85
        for: 1m # a brief peak is no reason to call anyone
        labels:
          severity: critical
        annotations:
          summary: A GPU is hotter than 85 °C
          description: "GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} is at {{ $value }} °C."

      - alert: GpuMemoryHigh
        expr: DCGM_FI_DEV_FB_USED / (DCGM_FI_DEV_FB_USED + DCGM_FI_DEV_FB_FREE) > 0.9
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A GPU's memory is more than 90% full
          description: >-
            GPU {{ $labels.gpu }} on {{ or $labels.Hostname $labels.instance }} has
            {{ $value | humanizePercentage }} of its memory in use.
