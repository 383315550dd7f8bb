# Machines that you reach by SSH, on a private network. Fill in the addresses and the user, then from a clone:
#   ray up cluster_configs/on-premises.yaml
# Each needs Python 3.11 or later, and the S3 server's endpoint_url and keys in its own ~/.aws.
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
  ~/aro-cluster/detector: detector
  ~/aro-cluster/datasets/aro_datasets: datasets/aro_datasets
  ~/aro-cluster/pyproject.toml: pyproject.toml
  ~/aro-cluster/constraints.txt: constraints.txt
  ~/aro-cluster/README.md: README.md
setup_commands:
  - python3 -m venv ~/aro && ~/aro/bin/pip install --constraint ~/aro-cluster/constraints.txt ~/aro-cluster
  - grep -q aro/bin ~/.bashrc || echo 'export PATH="$HOME/aro/bin:$PATH"' >> ~/.bashrc
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
