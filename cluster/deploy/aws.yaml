# A Ray cluster on AWS: one on-demand head, and spot GPU workers that come and go with the work.
# Replace REGISTRY, IMAGE_ID and the two instance profiles, then:
#
#   ray up cluster/deploy/aws.yaml
#   ray dashboard cluster/deploy/aws.yaml      # forwards the dashboard over ssh
#   ray job submit --address http://127.0.0.1:8265 -- cbm-tune sweep data=s3://... out=s3://...
cluster_name: cbm-tune
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # A stopped node's disk would keep its copy of the images.

auth:
  ssh_user: ubuntu # Must have uid 1000, like the image's user, who reads the token through it.

docker:
  image: REGISTRY/cbm-tune:0.1.0
  container_name: cbm-tune
  run_options: ["--ulimit nofile=65536:65536"]

# For a private REGISTRY, add its `docker login` here. These run on each machine before the pull.
initialization_commands: []

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # The head runs the driver and no fits.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image IMAGE_ID # An Ubuntu image with Docker and NVIDIA's driver and runtime.
      IamInstanceProfile: {Name: cbm-tune-head} # May use the bucket, and launch workers.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 1
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_run_options: ["--gpus all"] # The launcher picks NVIDIA's runtime, but no GPU.
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: cbm-tune-worker} # May use the bucket.
      BlockDeviceMappings: *disk

# The image holds everything. Left out, the commands would install a nightly Ray over it.
cluster_synced_files: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# Ray's own default serves the dashboard on every interface, and the launcher overrides the
# image's setting for usage statistics with that of the machine that runs `ray up`.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --dashboard-host=127.0.0.1 --autoscaling-config="$HOME/ray_bootstrap_config.yaml"
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
