# A database with its data and its write-ahead log. Both volumes of a replica land on one node.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: database
spec:
  replicas: 2
  selector:
    matchLabels: {app: database}
  template:
    metadata:
      labels: {app: database}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: database
          image: busybox:1.37
          command: [/bin/sh, -ec, "date >> /data/starts; date >> /wal/starts; exec sleep 86400"]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: wal, mountPath: /wal}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: holdfast
        accessModes: [ReadWriteOncePod]
        resources:
          requests: {storage: 2Gi}
    - metadata: {name: wal}
      spec:
        storageClassName: holdfast
        accessModes: [ReadWriteOncePod]
        resources:
          requests: {storage: 512Mi}
