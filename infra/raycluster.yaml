# The RayCluster that a run with `cluster.kuberay` creates. To change it, copy this file and name
# the copy in `cluster.kuberay.template`.
#
# The run fills in the name and labels, every image that is left empty, the claim and mount path
# of the volume `runs`, and the replicas, CPUs and GPUs of the first worker group.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {}
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # Keeps workers off the head, whose loss would take the cluster with it.
    template:
      spec:
        containers:
          - name: ray-head
            image: ""
            env:
              - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
            ports:
              - { name: gcs-server, containerPort: 6379 }
              - { name: client, containerPort: 10001 }
            resources:
              limits: { cpu: "1", memory: 4Gi }
            volumeMounts:
              - { name: runs, mountPath: /runs }
        volumes:
          - name: runs
            persistentVolumeClaim: { claimName: "" }
  workerGroupSpecs:
    - groupName: workers
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: ""
              resources:
                limits: { memory: 8Gi }
              volumeMounts:
                - { name: runs, mountPath: /runs }
          volumes:
            - name: runs
              persistentVolumeClaim: { claimName: "" }
