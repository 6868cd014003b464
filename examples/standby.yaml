# A claim that names this class has a standby on another node, which is brought up to date every
# 30 seconds. See docs/standbys.md.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: standby-30s
driverName: holdfast.csi
parameters:
  standbyEvery: 30s
