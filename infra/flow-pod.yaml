# A pod to start runs on KubeRay from, and the rights that it needs. docs/cloud.md has the steps.
apiVersion: v1
kind: ServiceAccount
metadata: { name: rllib-lite }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: rllib-lite }
rules:
  - { apiGroups: [ray.io], resources: [rayclusters], verbs: [get, create, delete] }
  # For the cluster's token. It opens all Secrets of the namespace.
  - { apiGroups: [""], resources: [secrets], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: rllib-lite }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: rllib-lite }
subjects:
  - { kind: ServiceAccount, name: rllib-lite }
---
apiVersion: v1
kind: Pod
metadata: { name: rllib-lite }
spec:
  serviceAccountName: rllib-lite
  containers:
    - name: flow
      image: registry.example.com/rl:1
      command: [sleep, infinity]
      envFrom:
        - secretRef: { name: aws }
