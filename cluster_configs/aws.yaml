# A CPU head with spot GPU workers that start on demand. From a clone, after aws-roles.yaml:
#   ray up cluster_configs/aws.yaml
# Ray's security group lets in only SSH and the cluster's own nodes.
cluster_name: aro
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the driver, and no trial.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: aro-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: &disks
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      IamInstanceProfile: {Name: aro-worker}
      MetadataOptions: {HttpTokens: required}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disks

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
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install -y pipx
  - pipx run uv venv --python 3.14 --seed --allow-existing ~/aro  # Ubuntu's own Python is older.
  - cd ~/aro-cluster && ~/aro/bin/pip install --constraint constraints.txt '.[tpe,ultralytics]'
  - grep -q aro/bin ~/.bashrc || echo 'export PATH="$HOME/aro/bin:$PATH"' >> ~/.bashrc
head_setup_commands: []
head_start_ray_commands:
  - ray stop  # Or a second `ray up` finds the port taken.
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
