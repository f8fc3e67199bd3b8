# Checks one node. Set the node, the image, and the resources as your device plugins call them.
#
#   kubectl create -f check-job.yaml
#
# The pod's log is the check's line. The Job fails if the node is bad, and tries again if it could not be tested.
apiVersion: batch/v1
kind: Job
metadata:
  name: rdma-gpu-bench-check
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 600
  ttlSecondsAfterFinished: 86400
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: check, operator: In, values: [1, 2]}
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        kubernetes.io/hostname: gpu001
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}
      # RoCE takes its addresses from the host's interfaces.
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: check
          image: rdma-gpu-bench:0.3.0
          args: [check, --expect-nics, "8", --expect-gpus, "8"]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            # It lifts the limit on locked memory.
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          resources:
            # Holding every GPU keeps jobs off the node meanwhile.
            limits: {nvidia.com/gpu: 8, rdma/hca: 1}
            requests: {cpu: "8", memory: 4Gi}
