# A head and up to four workers on AWS. Edit the lines marked EDIT, then, from this folder:
#
#   pip install "ray[default]" boto3
#   ray up cluster.yaml
#   ray dashboard cluster.yaml      # an SSH tunnel to the head; leave it running
#   ray job submit --address http://127.0.0.1:8265 --working-dir examples -- python solve.py
#   ray down cluster.yaml
#
# This file passes Ray's schema, but has never been launched. See docs/cluster.md.
cluster_name: ray-runtime
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to every node, and makes one if you have none
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2  # EDIT
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: m6i.xlarge
      ImageId: ami-EDIT  # EDIT: Ubuntu 24.04 for x86-64, in your region
      # Left to itself, Ray makes a group that opens SSH to every address. Make your own, with two inbound rules:
      # all traffic from the group itself (Ray, and the links between actors), and SSH from your address.
      SecurityGroupIds: [sg-EDIT]  # EDIT
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 64, Encrypted: true}
  worker:
    min_workers: 1
    max_workers: 4
    resources: {}
    node_config:
      <<: *machine
      InstanceType: m6i.2xlarge

# The head gets this checkout from you, and the workers get it from the head.
file_mounts:
  ~/ray-runtime: .
rsync_exclude: [.git, .venv, __pycache__, .mypy_cache, .ruff_cache, .pytest_cache, .hypothesis, dist]

setup_commands:
  # A new machine holds apt's lock until cloud-init is done.
  - cloud-init status --wait || true
  - test -x ~/venv/bin/pip || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/venv)
  - grep -q venv/bin/activate ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc
  # Every node needs the same Ray, also one that is added months later.
  - cd ~/ray-runtime && ~/venv/bin/pip install "ray[default]==2.61.0" ".[onnx,examples]"

head_setup_commands:
  - ~/venv/bin/pip install boto3

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
