# A claim that names this class is backed up every hour, and the last 24 of its backups are kept.
# See docs/backups.md.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: backup-hourly
driverName: holdfast.csi
parameters:
  backupEvery: 1h
  backupKeep: "24"
