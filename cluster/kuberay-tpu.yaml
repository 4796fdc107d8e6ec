# jobs/llama_8b.py on spot TPU v5e 4x8 slices, from zero: kubectl apply -f cluster/kuberay-tpu.yaml
# It needs GKE's Ray add-on or the KubeRay TPU webhook, which tell each pod its place in a slice.
# Replace each YOUR_... first. Applying it again after a delete resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llama-8b-tpu
spec:
  entrypoint: >-
    raytrain launch /opt/raytrain/jobs/llama_8b.py
    'dataloader_train.source.paths=gs://YOUR_BUCKET/tokens/*.npy'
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
      idleTimeoutSeconds: 600
      env:
        # Ray asks for at most this many pods at once, and rounds them down to whole slices. Its
        # default of 10 would never start a second slice of 8 hosts, or a first of 16.
        - {name: AUTOSCALER_MAX_CONCURRENT_LAUNCHES, value: "4096"}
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
      - groupName: v5e-4x8
        replicas: 0  # Slices, each of numOfHosts pods.
        minReplicas: 0
        maxReplicas: 4
        numOfHosts: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: YOUR_SERVICE_ACCOUNT
            restartPolicy: Never
            # On SIGTERM Ray drains the node, and raytrain moves off it. Raise the two together.
            # A preempted spot node gives about 15 s, whatever these say.
            terminationGracePeriodSeconds: 130
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
              cloud.google.com/gke-tpu-topology: 4x8
              cloud.google.com/gke-spot: "true"
            tolerations:
              - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: YOUR_IMAGE
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
                resources:
                  # Snapshots need eight shares of the state to be free: see `raytrain plan`.
                  limits: {cpu: "100", memory: 160Gi, google.com/tpu: "4"}
