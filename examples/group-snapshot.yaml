# A snapshot, at one instant, of all claims that have the label `app: database`. Each member gets a
# VolumeSnapshot, from which a claim is restored as in snapshot.yaml.
apiVersion: groupsnapshot.storage.k8s.io/v1beta2
kind: VolumeGroupSnapshotClass
metadata:
  name: holdfast
driver: holdfast.csi
deletionPolicy: Delete
---
apiVersion: groupsnapshot.storage.k8s.io/v1beta2
kind: VolumeGroupSnapshot
metadata:
  name: database
spec:
  volumeGroupSnapshotClassName: holdfast
  source:
    selector:
      matchLabels: {app: database}
