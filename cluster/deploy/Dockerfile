# One image for heads and workers. Build it from the root of a checkout:
#
#   docker build -f cluster/deploy/Dockerfile -t REGISTRY/cbm-tune:0.1.0 .
#
# torch's wheels bring CUDA with them, so a GPU node needs only NVIDIA's driver and runtime.
FROM python:3.11-slim-bookworm

# Ray's launcher needs rsync and ssh, and KubeRay's health probes need wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /opt/cbm-tune
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY cbmtune cbmtune
COPY cluster cluster
COPY datasets datasets
COPY cbm cbm
COPY tuning tuning
RUN pip install --no-cache-dir --constraint constraints.txt .

# Ray's launcher mounts the cluster's token under the HOME that the image declares, or else /root.
ENV HOME=/home/ray \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    HF_HUB_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 1000
WORKDIR /home/ray
# Docker would make .ray, for the token's mount, as root. The file keeps a head on Kubernetes
# from asking the cloud metadata addresses which cloud it is on. On AWS the launcher replaces it.
RUN mkdir .ray && echo '{}' > ray_bootstrap_config.yaml
CMD ["cbm-tune", "--help"]
