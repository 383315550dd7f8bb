# One search on a cluster that ends with it. The image and the secret are as in raycluster.yaml.
# Upload the data first: aro data shard my-dataset s3://YOUR_BUCKET/datasets/reef
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: aro-search}
spec:
  # Each retry resumes the run. After `aro stop` the command succeeds, so there is no retry.
  # The head downloads the pretrained backbone once. Without internet, add --backbone FOLDER or --backbone none.
  entrypoint: aro search --data s3://YOUR_BUCKET/datasets/reef --out s3://YOUR_BUCKET/runs/first --slots 8 --address auto
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # It runs the driver, and no trial.
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: aro-cluster:0.6.1
              envFrom: [{secretRef: {name: aro-s3}}]
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: aro-cluster:0.6.1
                envFrom: [{secretRef: {name: aro-s3}}]
                env: [{name: ARO_CACHE_DIR, value: /cache}]
                volumeMounts: [{name: cache, mountPath: /cache}]
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
            volumes: [{name: cache, emptyDir: {}}]
