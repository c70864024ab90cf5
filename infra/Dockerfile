# One image for the Prefect server, its worker and the Ray nodes. From the repository's root:
#
#   docker build -f infra/Dockerfile -t rllib-lite .
FROM python:3.11-slim-bookworm

ARG EXTRAS=box2d,llm,tensorboard
# KubeRay probes a pod with wget, or else asks the agent that the extra kubernetes brings.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/rllib-lite
COPY pyproject.toml constraints.txt README.md ./
COPY flows flows
COPY tasks tasks
COPY infra infra
COPY rllib_lite rllib_lite
# PyPI's torch runs on CUDA too. Ray's head asks cloud metadata addresses who it is unless that
# file is in its home. Box2D has no build for Linux on arm64.
RUN if [ "$(uname -m)" = aarch64 ]; then EXTRAS="${EXTRAS#box2d,}"; fi \
    && pip install --no-cache-dir -c constraints.txt ".[kubernetes,s3,${EXTRAS}]" \
    && useradd --create-home --uid 1000 runner \
    && echo '{}' > /home/runner/ray_bootstrap_config.yaml \
    && install -d -o runner /project

# GKE mounts the GPU's driver at /usr/local/nvidia, and tells the loader nothing of it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH="${PATH}:/usr/local/nvidia/bin" \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
USER 1000
WORKDIR /project
CMD ["rllib-lite", "--help"]
