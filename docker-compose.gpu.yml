# Lets the exporter see the GPUs. It is a file of its own because a host without the
# NVIDIA Container Toolkit refuses to start a container that asks for them.
services:
  exporter:
    volumes: ["/etc/passwd:/etc/passwd:ro"] # It names the users who hold the GPUs.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, utility]
