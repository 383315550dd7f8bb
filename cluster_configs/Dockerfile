# From a clone: docker build -f cluster_configs/Dockerfile -t aro-cluster:0.6.1 .
# Torch's wheel brings CUDA, so a node needs only the NVIDIA driver.
FROM python:3.14-slim
# KubeRay's probes use wget, and torch.compile a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends wget g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY constraints.txt ./
# The default build, cu132, needs driver 580 or later and a Turing GPU (T4) or later.
# For older ones, add --build-arg TORCH_BUILD=cu126.
ARG TORCH_BUILD
RUN pip install --no-cache-dir --constraint constraints.txt torch torchvision \
    ${TORCH_BUILD:+--index-url https://download.pytorch.org/whl/$TORCH_BUILD}
COPY pyproject.toml README.md LICENSE ./
COPY aro_cluster aro_cluster
COPY detector/aro_detector detector/aro_detector
COPY datasets/aro_datasets datasets/aro_datasets
# Ultralytics is AGPL, so the image has it only with --build-arg EXTRAS=tpe,ultralytics.
ARG EXTRAS=tpe
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"
RUN useradd --create-home --uid 1000 aro
USER 1000
WORKDIR /home/aro
# GKE mounts the driver here, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PATH=$PATH:/usr/local/nvidia/bin
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
