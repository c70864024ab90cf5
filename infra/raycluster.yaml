# The RayCluster that a run with `cluster.kuberay` creates. To change it, copy this file and name
# the copy in `cluster.kuberay.template`.
#
# The run fills in the name and labels, `rayVersion` and every image that is left empty, the claim
# and mount path of the volume `runs`, and the size of the first worker group. It adds the other
# settings of `cluster.kuberay` to every pod. With no claim, it takes the volume out.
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
              - { name: dashboard, containerPort: 8265 }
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
