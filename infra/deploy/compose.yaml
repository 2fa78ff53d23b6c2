# Ray, MLflow on PostgreSQL, and S3, on one machine. Every port is published on loopback alone.
# It starts only once infra/deploy/.env holds three secrets of your own; docs/cluster.md has the commands.
name: unireco

x-unireco: &unireco
  image: unireco
  pull_policy: never
  restart: unless-stopped

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: unireco
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in infra/deploy/.env}

services:
  ray:
    <<: *unireco
    build:
      context: ../..
      dockerfile: infra/deploy/Dockerfile
    command: ray start --head --block --dashboard-host 0.0.0.0
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_REGION: us-east-1
      MLFLOW_TRACKING_URI: http://mlflow:5000
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/deploy/.env}
      UNIRECO_HOME: s3://unireco
    init: true
    shm_size: 8gb  # Ray's object store and the loaders' batches
    # gpus: all
    ports: ["127.0.0.1:8265:8265"]
    volumes: ["cache:/cache"]
    depends_on:
      bucket: {condition: service_completed_successfully}
      mlflow: {condition: service_started}

  mlflow:
    <<: *unireco
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --allowed-hosts mlflow:5000,localhost:*,127.0.0.1:*
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination /data
    environment:
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/deploy/.env}
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["artifacts:/data"]
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/deploy/.env}
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username mlflow
      interval: 5s
      retries: 24
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway checks keys, so SeaweedFS's other ports stay inside its container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024
      -master.telemetry=false -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3-keys
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:8333/healthz
      interval: 5s
      retries: 24
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    image: chrislusf/seaweedfs:4.18
    network_mode: service:s3
    entrypoint: [sh, -c, "echo 's3.bucket.create -name unireco' | weed shell -master=127.0.0.1:9333"]
    depends_on:
      s3: {condition: service_healthy}

volumes:
  artifacts:
  cache:
  postgres:
  s3:
