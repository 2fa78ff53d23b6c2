# Ray's cluster launcher on AWS: a small head that stays, and up to four spot machines with a GPU that come and go.
# Change the region, the images, the bucket, the MLflow server and the instance profile, and then:
#
#   pip install '.[aws]'
#   ray up infra/deploy/ray-aws.yaml
#   ray dashboard infra/deploy/ray-aws.yaml     # a tunnel to 127.0.0.1:8265, for `ray job submit`
cluster_name: unireco
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false  # a stopped machine would keep its cached shards

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/unireco:0.1.0
  container_name: unireco
  run_options:
    - --ulimit nofile=65536:65536
    - --env AWS_EC2_METADATA_DISABLED=false  # the instance profile's keys come from there
    - --env AWS_REGION=us-east-1
    - --env MLFLOW_TRACKING_URI=https://mlflow.example.com
    - --env UNIRECO_HOME=s3://my-bucket

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it only drives
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &machine-image ami-0123456789abcdef0  # one with Docker and NVIDIA's driver and container toolkit
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *machine-image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: ray-autoscaler-v1}  # the head's; better, one that reaches only your bucket

# The image has all that is needed. Ray's defaults would install a nightly build.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard stays on the head's loopback.
head_start_ray_commands:
  - ray stop
  - ray start --head --port 6379 --autoscaling-config ~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address "$RAY_HEAD_IP:6379"
