# The agent on every node, with a file pool in /var/lib/holdfast. It needs no API access.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: holdfast.csi
spec:
  attachRequired: false
  fsGroupPolicy: File
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast-node
  namespace: kube-system
spec:
  selector:
    matchLabels: {app: holdfast-node}
  template:
    metadata:
      labels: {app: holdfast-node}
    spec:
      automountServiceAccountToken: false
      # To compare its mounts with kubelet's, and to name what holds a volume.
      hostPID: true
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      containers:
        - name: holdfast
          image: localhost/holdfast:dev
          args:
            - node
            - --node-id=$(NODE_NAME)
            - --kubelet-dir=/var/lib/kubelet
            - --http-address=0.0.0.0:9809
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            privileged: true
          readinessProbe:
            httpGet: {path: /healthz, port: 9809}
            periodSeconds: 2
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional}
            # So that a disk that is mounted there late is seen.
            - {name: pool, mountPath: /var/lib/holdfast, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/holdfast-node}
      volumes:
        - name: kubelet
          hostPath: {path: /var/lib/kubelet, type: Directory}
        - name: pool
          hostPath: {path: /var/lib/holdfast, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/holdfast-node, type: DirectoryOrCreate}
