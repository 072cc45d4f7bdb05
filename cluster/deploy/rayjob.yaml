# A campaign on Kubernetes, with the KubeRay operator. This file has never been applied to a cluster.
#
# It needs an image with kernelopt, ray[default] and a C++ compiler, and a volume claim `kernelopt`
# that holds a KernelBench checkout. Only the head mounts the volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kernelopt
spec:
  # KubeRay submits a job only once all of `replicas` run. So it starts with one GPU, and asks for the rest.
  entrypoint: >-
    sh -c "python -m cluster.request_gpus 8 &&
    exec kernelopt bench /data/KernelBench --select 1,2 --out /data/runs/campaign --resume --device cuda --ray-address auto"
  backoffLimit: 3 # each retry has a new cluster, and goes on from the volume
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image kernelopt:latest
              env: &env
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
              resources:
                # The head runs a Coordinator process for each problem in flight.
                requests: { cpu: "4", memory: 16Gi }
                limits: { memory: 16Gi }
              volumeMounts:
                - { name: data, mountPath: /data }
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: kernelopt }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 8 # as many as the entrypoint asks for
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  # Whole and equal, so that the static CPU policy gives the pod cores of its own.
                  requests: &worker { cpu: "16", memory: 96Gi, nvidia.com/gpu: "1" }
                  limits: *worker
