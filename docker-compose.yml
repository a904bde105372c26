# Works as it is, with no GPU and no .env. The settings are in .env.example. It needs Compose 2.20 or newer.
name: trainmon

x-service: &service
  restart: unless-stopped
  # There is no `no-new-privileges`, since Ubuntu's Docker snap cannot start a container with it.
  # Our image has no setuid program instead.
  cap_drop: [ALL]
  logging:
    driver: json-file
    options: { max-size: 10m, max-file: "3" }

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 60s

x-built: &built
  <<: *service
  build:
    context: .
    dockerfile: exporter/Dockerfile
    args:
      BASE: ${TRAINMON_REGISTRY:+${TRAINMON_REGISTRY:-}/library/}python:3.12-slim-bookworm
      PIP_INDEX_URL:
  pull_policy: build # so that `up` runs the new code after `git pull`

x-after-setup: &after-setup
  setup: { condition: service_completed_successfully }

services:
  # Makes the password of Prometheus and Alertmanager, gives the history to TRAINMON_USER, and exits.
  setup:
    <<: *built
    restart: "no"
    command: [sh, -c, 'python -m trainmon.up.login /login && chown -R "$$0" /data', "${TRAINMON_USER:-1000:1000}"]
    user: "0:0" # a new volume is root's
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    environment:
      TRAINMON_TOKEN: # Alertmanager sends it to the relay
    volumes: [login:/login, exporter-data:/data]

  exporter:
    <<: *built
    depends_on: *after-setup
    user: "${TRAINMON_USER:-1000:1000}"
    uts: host # labels and messages name the host, not the container's id
    pid: host # it sees at once that a trainer was killed, and which GPUs are whose
    # With these it may do what `trainmon serve` may outside Docker, as the same user.
    security_opt:
      - label:disable # SELinux would hide the logs, which are never relabelled
      - apparmor:${TRAINMON_APPARMOR:-unconfined} # Docker's profile hides trainers, and logs each look at one
    environment:
      TRAINMON_LOGDIR: /logs
      TRAINMON_HOST_LOGDIR: ${TRAINMON_LOGDIR:-./logs}
      TRAINMON_BIND: ${TRAINMON_BIND:-127.0.0.1}
      TRAINMON_LOCAL_PAGE: http://127.0.0.1:${TRAINMON_PORT:-9400}
      TRAINMON_LOGIN_DIR: /login
      TRAINMON_NOTIFY: "off" # Alertmanager sends
      TRAINMON_ALERTMANAGER_URL: http://alertmanager:9093 # for the page
      TRAINMON_RELAY_URL: http://relay:9401 # `trainmon run` asks whether its messages have left
      TRAINMON_PROMETHEUS_URL: http://prometheus:9090 # for `trainmon backfill` and `trainmon query`
      # These are passed on only when they are set.
      TRAINMON_TOKEN:
      TRAINMON_HOSTNAME:
      TRAINMON_PUBLIC_URL:
      TRAINMON_LANGUAGE:
      TRAINMON_HISTORY_DAYS:
      TRAINMON_HISTORY_MIB:
      TRAINMON_INTERVAL:
      TRAINMON_STALL_AFTER:
      TRAINMON_KEEP_ENDED:
      TRAINMON_TAGS:
      TRAINMON_MAX_TAGS:
      TRAINMON_MAX_SERIES:
      TRAINMON_DCGM_NAMES:
      TRAINMON_DEVICES:
      TRAINMON_NO_HOSTNAME:
      TRAINMON_USE_OLD_NAMESPACE:
      TRAINMON_REPLACE_BLANKS_IN_MODEL_NAME:
      # These name a path inside the container, so mount it below.
      TRAINMON_COLLECTORS:
      TRAINMON_HPC_JOB_MAPPING_DIR:
    ports: ["${TRAINMON_BIND:-127.0.0.1}:${TRAINMON_PORT:-9400}:9400"]
    volumes:
      - exporter-data:/data
      - login:/login:ro
      - type: bind
        source: ${TRAINMON_LOGDIR:-./logs}
        target: /logs
        read_only: true
        bind: { create_host_path: false } # a mistyped path is an error, not a new directory owned by root
    healthcheck: &exporter-health
      <<: *health
      test:
        - CMD
        - python
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:9400/health")

  # A process of its own, so that it can say that the exporter is down. Its port is not published.
  relay:
    <<: *built
    depends_on: *after-setup
    command: [trainmon, relay]
    environment:
      TRAINMON_RELAY_LISTEN: 0.0.0.0:9401
      TRAINMON_UNPUBLISHED: "1"
      TRAINMON_EXPORTERS: ${TRAINMON_EXPORTERS:-exporter:9400}
      TRAINMON_TARGETS: /targets
      TRAINMON_PROMETHEUS_URL: http://prometheus:9090 # for the value of a rule of your own
      TRAINMON_LOGIN_DIR: /login
      TRAINMON_STATE_FILE: /data/relay.json
      TRAINMON_LOCAL_GRAFANA: http://127.0.0.1:${TRAINMON_GRAFANA_PORT:-3000}
      # These are passed on only when they are set.
      TRAINMON_FEISHU_URL:
      TRAINMON_FEISHU_SECRET:
      TRAINMON_DINGTALK_URL:
      TRAINMON_DINGTALK_SECRET:
      TRAINMON_WECOM_URL:
      TRAINMON_APPRISE_URLS:
      TRAINMON_WEBHOOK_URL:
      TRAINMON_HEARTBEAT_URL:
      TRAINMON_DIGEST:
      TRAINMON_LANGUAGE:
      TRAINMON_PUBLIC_URL:
      TRAINMON_GRAFANA_URL:
      TRAINMON_TOKEN:
      TZ:
    volumes:
      - relay-data:/data
      - login:/login:ro
      - ./prometheus/targets:/targets:ro,z
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:9401/health")

  # Prometheus and Alertmanager need the login, and stay on loopback whatever TRAINMON_BIND says.
  prometheus:
    <<: *service
    image: &prometheus-image ${TRAINMON_REGISTRY:+${TRAINMON_REGISTRY:-}/}prom/prometheus:v3.16.0
    depends_on: *after-setup
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.config.file=/login/web.yml
      - --web.enable-remote-write-receiver # for `trainmon backfill`
      - --web.cors.origin=none # by default any site's page may read it
      - --web.external-url=http://127.0.0.1:${TRAINMON_PROMETHEUS_PORT:-9090}
    ports: ["127.0.0.1:${TRAINMON_PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro,z
      - prometheus-data:/prometheus
      - login:/login:ro
    healthcheck: # it must answer, and refuse; a password on this command line would show in the host's `ps`
      <<: *health
      test: wget -q -Y off -O /dev/null http://127.0.0.1:9090/-/ready 2>&1 | grep -q ' 401 '

  alertmanager:
    <<: *service
    image: ${TRAINMON_REGISTRY:+${TRAINMON_REGISTRY:-}/}prom/alertmanager:v0.35.0
    depends_on: *after-setup
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.config.file=/login/web.yml
      - --web.external-url=http://127.0.0.1:${TRAINMON_ALERTMANAGER_PORT:-9093}
    ports: ["127.0.0.1:${TRAINMON_ALERTMANAGER_PORT:-9093}:9093"]
    volumes:
      - ./alertmanager:/etc/alertmanager:ro,z
      - alertmanager-data:/alertmanager
      - login:/login:ro
    healthcheck:
      <<: *health
      test: wget -q -Y off -O /dev/null http://127.0.0.1:9093/-/ready 2>&1 | grep -q ' 401 '

  grafana:
    <<: *service
    # From 13.2 the Prometheus data source is a plugin, and if that fails to load, every panel is empty.
    image: ${TRAINMON_REGISTRY:+${TRAINMON_REGISTRY:-}/}grafana/grafana:13.1.10
    depends_on: *after-setup
    entrypoint: [sh, /etc/grafana/start.sh, /run.sh]
    environment:
      TRAINMON_BIND: ${TRAINMON_BIND:-127.0.0.1}
      TRAINMON_GRAFANA_PORT: ${TRAINMON_GRAFANA_PORT:-3000}
      TRAINMON_HAS_TOKEN: ${TRAINMON_TOKEN:+1}
      TRAINMON_GRAFANA_URL:
      TRAINMON_GRAFANA_PASSWORD:
      NO_PROXY: prometheus,demo-prometheus,alertmanager # Docker hands the host's proxy to every container
    ports: ["${TRAINMON_BIND:-127.0.0.1}:${TRAINMON_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana:/etc/grafana:ro,z
      - grafana-data:/var/lib/grafana
      - login:/login:ro
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]

  # `docker compose --profile demo up` adds simulated runs and GPUs. They have a Prometheus of their own and
  # keep nothing. In Grafana, choose the data source "Simulated demo".
  demo:
    <<: *built
    profiles: [demo]
    restart: "no"
    environment:
      TRAINMON_DEMO: "1"
      TRAINMON_BIND: 127.0.0.1
      TRAINMON_LOCAL_PAGE: http://127.0.0.1:${TRAINMON_DEMO_PORT:-9410}
      TRAINMON_HOSTNAME: demo
      TRAINMON_STALL_AFTER: "20"
      TRAINMON_INTERVAL: "1"
    ports: ["127.0.0.1:${TRAINMON_DEMO_PORT:-9410}:9400"]
    tmpfs: ["/data:mode=1777"]
    healthcheck: *exporter-health

  demo-prometheus:
    <<: *service
    profiles: [demo]
    restart: "no"
    image: *prometheus-image
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=1d
    volumes:
      - ./grafana/demo:/etc/prometheus:ro,z
      - ./prometheus/rules:/etc/rules:ro,z
    tmpfs: ["/prometheus:mode=1777"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

volumes:
  login:
  exporter-data:
  relay-data:
  prometheus-data:
  alertmanager-data:
  grafana-data:
