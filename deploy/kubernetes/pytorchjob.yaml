# An example: each pod pushes to the exporter on its own node, and one name makes them one run.
# It needs Kubeflow's Training Operator v1, and in its namespace a secret `trainmon` with TRAINMON_TOKEN alone.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: sft
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: your-training-image # with trainmon installed
              command: [trainmon, run, --, torchrun, train.py]
              env:
                - name: NODE_IP
                  valueFrom: { fieldRef: { fieldPath: status.hostIP } }
                - name: NODE_NAME
                  valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
                - { name: TRAINMON_URL, value: "http://$(NODE_IP):9400" }
                - name: TRAINMON_RUN
                  valueFrom: { fieldRef: { fieldPath: "metadata.labels['training.kubeflow.org/job-name']" } }
                - name: TRAINMON_TOKEN
                  valueFrom: { secretKeyRef: { name: trainmon, key: TRAINMON_TOKEN } }
              resources:
                limits: { nvidia.com/gpu: 8 }
              volumeMounts: [{ name: shm, mountPath: /dev/shm }]
          # A container's own 64 MiB is too little for NCCL and data loaders.
          volumes: [{ name: shm, emptyDir: { medium: Memory } }]
    Worker:
      replicas: 3
      restartPolicy: Never
      template: *pod
