# From a clone: docker build -f cluster_configs/Dockerfile -t aro-cluster:0.3.0 .
# Torch's wheel brings CUDA, so a node needs only the NVIDIA driver.
FROM python:3.11-slim
# KubeRay's probes use wget, and torch.compile a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends wget g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY aro_cluster aro_cluster
COPY detector/aro_detector detector/aro_detector
COPY datasets/aro_datasets datasets/aro_datasets
ARG EXTRAS=timm,tpe
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"
RUN useradd --create-home --uid 1000 aro
USER 1000
WORKDIR /home/aro
ENV RAY_USAGE_STATS_ENABLED=0
