# The least rights that `--launch kubernetes` needs, in a namespace of its own.
#
#   kubectl apply -f kubernetes-rbac.yaml
#   rdma-gpu-bench accept --launch kubernetes --namespace rdma-gpu-bench --image IMAGE --selector LABEL
#
# A coordinator inside the cluster runs as the service account. For one outside, add its user to both bindings.
# Whoever may create pods here may create privileged ones, so bind only administrators.
apiVersion: v1
kind: Namespace
metadata:
  name: rdma-gpu-bench
  # The pods need IPC_LOCK and the host's network, which the level `baseline` refuses.
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: rdma-gpu-bench, namespace: rdma-gpu-bench}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: rdma-gpu-bench, namespace: rdma-gpu-bench}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: rdma-gpu-bench, namespace: rdma-gpu-bench}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rdma-gpu-bench}
subjects: [{kind: ServiceAccount, name: rdma-gpu-bench, namespace: rdma-gpu-bench}]
---
# It is not needed with --hosts and a --pod-template that names the resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: rdma-gpu-bench}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: rdma-gpu-bench}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rdma-gpu-bench}
subjects: [{kind: ServiceAccount, name: rdma-gpu-bench, namespace: rdma-gpu-bench}]
