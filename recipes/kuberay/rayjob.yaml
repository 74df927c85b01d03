# kubectl apply -f recipes/kuberay/rayjob.yaml, with KubeRay 1.6 or later. It has not run on Kubernetes.
# You bring the image, with this repository installed in /agl-ray, and a volume claim named agl-runs.
apiVersion: v1
kind: ConfigMap
metadata: {name: agl-ray-home}
data:
  ray_bootstrap_config.yaml: "{}"  # without it in HOME, Ray queries cloud metadata addresses
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: agl-gsm8k}
spec:
  entrypoint: >-
    python -m agl_ray train /agl-ray/configs/gsm8k-gpu.yaml run.dir=/runs/gsm8k
    learner.ranks=4 sampler.replicas=4 rollout.workers=4 train.max_staleness=2
  backoffLimit: 3  # if the head is lost, a new cluster resumes the run
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image your-registry/agl-ray:latest
              env: &env [{name: HOME, value: /home/ray}]
              resources:
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts:
                - &bootstrap {name: home, mountPath: /home/ray/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
                - {name: runs, mountPath: /runs}
          volumes:
            - &home {name: home, configMap: {name: agl-ray-home}}
            - {name: runs, persistentVolumeClaim: {claimName: agl-runs}}  # a block volume: SQLite's WAL fails on NFS
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
                volumeMounts: [*bootstrap]
            volumes: [*home]
