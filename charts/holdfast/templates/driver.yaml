apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: holdfast.csi
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
  annotations:
    holdfast.csi/namespace: {{ quote .Release.Namespace }}
spec:
  attachRequired: false
  storageCapacity: true
  fsGroupPolicy: File
  seLinuxMount: true
  volumeLifecycleModes: [Persistent]
{{- range list .Values.storageClass .Values.availabilityClass }}
{{- if .create }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "holdfast.labels" $ | nindent 4 }}
  {{- if .isDefault }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: holdfast.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
reclaimPolicy: {{ .reclaimPolicy }}
{{- with .parameters }}
parameters: {{ include "holdfast.texts" . }}
{{- end }}
{{- end }}
{{- end }}
