# jobs/llama_8b.py on spot nodes with 8 H100s, from zero: kubectl apply -f cluster/kuberay-gpu.yaml
# Replace each YOUR_... first. Applying it again after a delete resumes the run.
# The nodes need NVIDIA's driver 580 or later: on GKE, gpu-driver-version=latest in the node pool.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llama-8b-gpu
spec:
  entrypoint: >-
    raytrain launch /opt/raytrain/jobs/llama_8b.py
    'dataloader_train.source.paths=gs://YOUR_BUCKET/tokens/*.npy'
    cluster.accelerator=gpu cluster.accelerator_type=H100 '~cluster.topology'
    cluster.hosts=4 cluster.devices_per_host=8 model_parallel.fsdp=8 trainer.grad_accum_iter=2
  runtimeEnvYAML: |
    env_vars:
      RAYTRAIN_ROOT: gs://YOUR_BUCKET/runs
      RAY_JOB_STOP_WAIT_TIME_S: "600"  # The time that `ray job stop` leaves the run to save.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  backoffLimit: 2  # If the head is lost, a new cluster resumes from the last checkpoint.
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # The operator makes the token, in a Secret named after the cluster.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP  # Reach the dashboard with kubectl port-forward.
      rayStartParams:
        num-cpus: "0"  # Only the driver runs here. Keep it off spot nodes.
      template:
        spec:
          serviceAccountName: YOUR_SERVICE_ACCOUNT  # May read and write the bucket.
          containers:
            - name: ray-head
              image: YOUR_IMAGE  # Built from cluster/Dockerfile.
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: h100
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          # The autoscaler has to know the type before a node exists.
          resources: '"{\"accelerator_type:H100\": 1}"'
        template:
          spec:
            serviceAccountName: YOUR_SERVICE_ACCOUNT
            restartPolicy: Never
            # On SIGTERM Ray drains the node, and raytrain moves off it. Raise the two together.
            # A preempted spot node gives about 15 s, whatever these say.
            terminationGracePeriodSeconds: 130
            nodeSelector:  # These are GKE's labels; other clusters have their own.
              cloud.google.com/gke-accelerator: nvidia-h100-80gb
              cloud.google.com/gke-spot: "true"
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: YOUR_IMAGE
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
                resources:
                  # Snapshots need eight shares of the state to be free: see `raytrain plan`.
                  limits: {cpu: "180", memory: 1500Gi, nvidia.com/gpu: "8"}
