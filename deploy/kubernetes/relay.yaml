# Alertmanager posts here, with the token. The secret also holds the chats' variables.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trainmon-relay
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would each send
  selector:
    matchLabels: { app.kubernetes.io/name: trainmon-relay }
  template:
    metadata:
      labels: { app.kubernetes.io/name: trainmon-relay }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: relay
          image: trainmon
          args: [trainmon, relay, --state-file=/data/relay.json]
          env:
            - { name: TRAINMON_RELAY_LISTEN, value: "0.0.0.0:9401" }
          envFrom: [{ secretRef: { name: trainmon } }]
          ports: [{ name: metrics, containerPort: 9401 }]
          readinessProbe: { httpGet: { path: /health, port: metrics } }
          resources:
            requests: { cpu: 10m, memory: 96Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: state, mountPath: /data }]
      volumes: [{ name: state, emptyDir: {} }]
---
apiVersion: v1
kind: Service
metadata:
  name: trainmon-relay
spec:
  selector: { app.kubernetes.io/name: trainmon-relay }
  ports: [{ name: metrics, port: 9401 }]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trainmon-relay
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: { app.kubernetes.io/name: trainmon-relay }
  podMetricsEndpoints: [{ port: metrics }]
