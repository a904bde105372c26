# Built from the repository's root: docker build -f exporter/Dockerfile .
FROM python:3.12-slim-bookworm

WORKDIR /src
COPY pyproject.toml README.md ./
COPY exporter/trainmon exporter/trainmon
RUN pip install --no-cache-dir ".[tensorboard,kubernetes]"

# Any user may write here, because compose runs the exporter as whoever can read the logs.
RUN mkdir -m 1777 /data
WORKDIR /data
USER 1000:1000

# The NVIDIA Container Toolkit mounts the host's NVML for `utility`, so no CUDA image is needed.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENV TRAINMON_LISTEN=0.0.0.0:9400 TRAINMON_DATA_DIR=/data TRAINMON_OWN_CONTAINER=1
EXPOSE 9400
CMD ["trainmon", "serve"]
