# One exporter on each GPU node. It claims no GPU: the NVIDIA runtime gives it NVML alone.
# render.py adds the runtime class and the node selector, where the cluster has them.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: trainmon
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: trainmon }
  template:
    metadata:
      labels: { app.kubernetes.io/name: trainmon }
    spec:
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      automountServiceAccountToken: false
      enableServiceLinks: false # they would arrive as TRAINMON_* variables
      containers:
        - name: exporter
          image: trainmon
          args: [trainmon, serve, --kubernetes, --notify=off]
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: TRAINMON_TOKEN
              valueFrom: { secretKeyRef: { name: trainmon, key: TRAINMON_TOKEN } }
          ports: [{ name: metrics, containerPort: 9400, hostPort: 9400 }] # trainers push to their node
          readinessProbe: { httpGet: { path: /health, port: metrics } }
          livenessProbe: { httpGet: { path: /health, port: metrics }, timeoutSeconds: 5, failureThreshold: 12 }
          resources:
            requests: { cpu: 20m, memory: 128Mi }
            limits: { memory: 512Mi }
          securityContext:
            runAsUser: 0 # the kubelet's socket is root's; there are no capabilities to go with it
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true }
            - { name: history, mountPath: /data }
      volumes:
        - { name: pod-resources, hostPath: { path: /var/lib/kubelet/pod-resources, type: Directory } }
        - { name: history, hostPath: { path: /var/lib/trainmon, type: DirectoryOrCreate } }
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trainmon
spec:
  jobLabel: app.kubernetes.io/name # the rules look for job="trainmon"
  selector:
    matchLabels: { app.kubernetes.io/name: trainmon }
  podMetricsEndpoints:
    - port: metrics
      interval: 5s
      honorLabels: true # so that pod, namespace and container are those of the GPU's holder
      relabelings:
        # By the node, so that a new exporter pod goes on with the same series.
        - { sourceLabels: [__meta_kubernetes_pod_host_ip], targetLabel: instance, replacement: "$1:9400" }
        - { action: labeldrop, regex: pod|namespace|container }
