# Machines that you reach by SSH, on a private network. Fill in the addresses and the user, then from a clone:
#   ray up cluster_configs/on-premises.yaml
# All need Python 3.14, and the S3 server's endpoint_url and keys in their own ~/.aws.
# `ray up` ends any Ray that this user already runs on them.
cluster_name: aro
auth_mode: token
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: YOUR_USER

# Only what an install needs: a clone may also hold data and keys.
file_mounts:
  ~/aro-cluster/aro_cluster: aro_cluster
  ~/aro-cluster/detector/aro_detector: detector/aro_detector
  ~/aro-cluster/datasets/aro_datasets: datasets/aro_datasets
  ~/aro-cluster/pyproject.toml: pyproject.toml
  ~/aro-cluster/constraints.txt: constraints.txt
  ~/aro-cluster/README.md: README.md
  ~/aro-cluster/LICENSE: LICENSE
setup_commands:
  - python3.14 -m venv ~/aro
  - cd ~/aro-cluster && ~/aro/bin/pip install --constraint constraints.txt '.[tpe,ultralytics]'
  - grep -q aro/bin ~/.bashrc || echo 'export PATH="$HOME/aro/bin:$PATH"' >> ~/.bashrc
head_start_ray_commands:
  - ray stop  # Or a second `ray up` finds the port taken.
  # `ray up` sets these variables for version 2 of the autoscaler. That counts the head among the listed workers,
  # and so leaves one of them out. Version 1 starts them all.
  - >-
    unset RAY_CLOUD_INSTANCE_ID RAY_NODE_TYPE_NAME; export RAY_enable_autoscaler_v2=0 RAY_worker_niceness=0;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
