# A backup of the claim `data` in the repository `default`, and a claim that is restored from it.
# See docs/backups.md.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: holdfast-backup
driver: holdfast.csi
# With Retain, the backup outlasts its VolumeSnapshot and its namespace.
deletionPolicy: Delete
parameters:
  backupRepository: default
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: data-backup
spec:
  volumeSnapshotClassName: holdfast-backup
  source:
    persistentVolumeClaimName: data
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: restored
spec:
  storageClassName: holdfast
  accessModes: [ReadWriteOnce]
  dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: data-backup}
  resources:
    requests: {storage: 1Gi}
