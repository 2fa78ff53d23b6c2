# One run on a Ray cluster of its own: a head and two pods of four GPUs. It needs KubeRay 1.6 or later.
# Change the image, the bucket and the command, make the secret `unireco` as docs/cluster.md says, and then:
#
#   kubectl apply -f infra/deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: unireco
spec:
  entrypoint: >-
    python -m trainer.run --config unicl-resnet50 --data s3://my-bucket/sets/pairs --out s3://my-bucket/runs/unicl
    --workers 8 --gpus_per_worker 1 --wait 1800
  backoffLimit: 3  # after a lost head: a new cluster, on which the same command carries on
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # it only drives; keep it off spot machines
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/unireco:0.1.0
              envFrom: &settings
                - secretRef: {name: unireco}
              resources:
                requests: {cpu: "2", memory: 16Gi}
                limits: {memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {fsGroup: 1000}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *settings
                env:
                  - {name: UNIRECO_SHARD_CACHE_GB, value: "80"}
                resources:
                  limits: {cpu: "40", memory: 160Gi, nvidia.com/gpu: "4"}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: cache
                emptyDir: {sizeLimit: 100Gi}
