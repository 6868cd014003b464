# Settings that a claim can take on while it is in use:
#   kubectl patch pvc NAME -p '{"spec": {"volumeAttributesClassName": "careful"}}'
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: careful
driverName: holdfast.csi
parameters:
  undeleteWindow: 1d
  readAhead: 1Mi
