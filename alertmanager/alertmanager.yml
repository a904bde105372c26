# The chats' addresses are secrets, so they are in the relay's environment and not here. See docs/alerts.md.
route:
  receiver: chat # everything but warnings, so a rule with no severity is sent too
  group_by: [alertname] # alerts of one kind are one message
  group_wait: 10s
  group_interval: 5m # the quiet time; keep it under the ten minutes for which the rules hold an event
  repeat_interval: 24h # the relay passes on only what is new
  routes:
    - matchers: ['severity="warning"']
      receiver: nobody # recorded and shown, never sent
    - matchers: ['alertname="Heartbeat"']
      receiver: heartbeat
      group_interval: 30s
      repeat_interval: 50s
    # Each run's trouble has a quiet time of its own. The relay merges what arrives together.
    - matchers: ['severity!~"info|notice"', 'run!=""'] # on Kubernetes an end is a `notice`
      group_by: [alertname, run]
    # `trainmon run --stop-on` waits for this message, and the machine is idle meanwhile.
    - matchers: ['alertname="TrainingStopped"']
      group_by: [alertname, run]
    # A sweep's ends share a message, but none waits long for the others.
    - matchers: ['alertname=~"TrainingFinished|TrainingEnded"']
      group_interval: 20s

# A cause silences its symptoms.
inhibit_rules:
  - source_matchers: ['alertname=~"TrainingFailed|TrainingCutOff"']
    target_matchers: ['alertname=~"TrainingStalled|TrainingSlowdown|TrainingRankBehind|GpuSlowerThanPeers"']
    equal: [run]
  - source_matchers: ['alertname="TrainingStalled"']
    target_matchers: ['alertname=~"TrainingSlowdown|TrainingRankBehind"']
    equal: [run]
  # Readings that have vanished would also pass for an all-clear.
  - source_matchers: ['alertname="ExporterDown"']
    target_matchers: ['alertname!="ExporterDown"']
    equal: [instance]
  - source_matchers: ['alertname="GpuLost"']
    target_matchers: ['alertname=~"GpuTemperatureHigh|GpuMemory.+|GpuThrottled|GpuRemapFailed"']
    equal: [instance, gpu]
  - source_matchers: ['alertname="GpuLost"']
    target_matchers: ['alertname="ExporterSourceDown"', 'source="gpu"']
    equal: [instance]
  - source_matchers: ['alertname=~"GpuLost|GpuRemapFailed|GpuMemoryErrors"']
    target_matchers: ['alertname="GpuNeedsRecovery"']
    equal: [instance, gpu]
  - source_matchers: ['alertname="GpuMemoryOnlyCache"']
    target_matchers: ['alertname="GpuMemoryHigh"']
    equal: [UUID]

receivers:
  - name: nobody
  - name: chat
    webhook_configs:
      - url: http://relay:9401/alerts
        http_config: &token # compose and `trainmon up` write TRAINMON_TOKEN to this file
          authorization: { credentials_file: /login/relay-token }
  - name: heartbeat
    webhook_configs:
      - url: http://relay:9401/heartbeat
        http_config: *token
        send_resolved: false
