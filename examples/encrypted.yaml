# Each claim of this class is encrypted, with the passphrase in the Secret CLAIM-key of its namespace:
#   kubectl create secret generic data-key --from-file=passphrase=FILE
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: encrypted
provisioner: holdfast.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  encryption: luks
  csi.storage.k8s.io/node-stage-secret-name: ${pvc.name}-key
  csi.storage.k8s.io/node-stage-secret-namespace: ${pvc.namespace}
