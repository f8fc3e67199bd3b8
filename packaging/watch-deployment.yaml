# Watches the nodes of a selector. Apply kubernetes-rbac.yaml first, and set the images and the selector.
#
# The coordinator runs here, and its image needs kubectl too. It makes a pod on each node, which asks for no GPU and no
# NIC. Nodes that get the label later are watched after `kubectl rollout restart`.
apiVersion: apps/v1
kind: Deployment
metadata: {name: rdma-gpu-bench-watch, namespace: rdma-gpu-bench}
spec:
  replicas: 1
  # Two at once would write one journal.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: rdma-gpu-bench-watch}
  template:
    metadata:
      labels: {app: rdma-gpu-bench-watch}
    spec:
      serviceAccountName: rdma-gpu-bench
      containers:
        - name: watch
          image: rdma-gpu-bench-kubectl:0.3.0
          args:
            - watch
            - --launch=kubernetes
            - --namespace=rdma-gpu-bench
            - --image=rdma-gpu-bench:0.3.0
            - --selector=nvidia.com/gpu.present=true
            - --listen=0.0.0.0:9519
            - --journal=/journal/watch.json
          ports:
            - {name: http, containerPort: 9519}
          livenessProbe:
            httpGet: {path: /status.json, port: http}
            periodSeconds: 60
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 200m, memory: 512Mi}
          volumeMounts:
            - {name: journal, mountPath: /journal}
      volumes:
        - name: journal
          persistentVolumeClaim: {claimName: rdma-gpu-bench-watch}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: rdma-gpu-bench-watch, namespace: rdma-gpu-bench}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: rdma-gpu-bench-watch, namespace: rdma-gpu-bench}
spec:
  selector: {app: rdma-gpu-bench-watch}
  ports:
    - {name: http, port: 9519, targetPort: http}
