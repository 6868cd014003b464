# A claim on a volume that `holdfast volume create NAME --size 1Gi` made. Fill in NAME, and the
# id and poolUuid from `holdfast volume show NAME -o json`.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: NAME
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  volumeMode: Filesystem
  csi:
    driver: holdfast.csi
    volumeHandle: VOLUME_ID
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: holdfast.csi/pool-POOL_UUID, operator: In, values: ["true"]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: NAME
spec:
  storageClassName: ""
  volumeName: NAME
  accessModes: [ReadWriteOnce]
  volumeMode: Filesystem
  resources:
    requests: {storage: 1Gi}
