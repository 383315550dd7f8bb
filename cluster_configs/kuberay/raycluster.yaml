# A standing cluster for `aro submit`, for KubeRay 1.6 or later. Point `image` at your build of ../Dockerfile.
# The secret aro-s3 holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, unless it is AWS, AWS_ENDPOINT_URL.
# KubeRay puts the cluster's token in the secret aro, under auth_token.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: aro}
spec:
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
