# Built from the repository's root: docker build -f exporter/Dockerfile .
ARG BASE=python:3.12-slim-bookworm
FROM $BASE

# The dependencies have a layer of their own, so that a change of the code downloads nothing.
ARG PIP_INDEX_URL
WORKDIR /src
COPY pyproject.toml exporter/requirements.py ./
RUN python requirements.py >requirements.txt && pip install --no-cache-dir -r requirements.txt
COPY README.md ./
COPY exporter/trainmon exporter/trainmon
RUN pip install --no-cache-dir --no-index --no-build-isolation --no-deps .

RUN mkdir -m 1777 /data && find / -xdev -type f -perm /6000 -exec chmod a-s {} +
WORKDIR /data
USER 1000:1000

# The NVIDIA Container Toolkit mounts the host's NVML for `utility`, so no CUDA image is needed.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENV TRAINMON_LISTEN=0.0.0.0:9400 TRAINMON_DATA_DIR=/data TRAINMON_OWN_CONTAINER=1
EXPOSE 9400
CMD ["trainmon", "serve"]
