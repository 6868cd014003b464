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
{{- range include "holdfast.classes" . | fromJson }}
{{- $annotations := default (dict) .annotations }}
{{- if .isDefault }}
{{- $_ := set $annotations "storageclass.kubernetes.io/is-default-class" "true" }}
{{- end }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "holdfast.labels" $ | nindent 4 }}
  {{- with $annotations }}
  annotations: {{ include "holdfast.texts" . }}
  {{- end }}
provisioner: holdfast.csi
volumeBindingMode: {{ default "WaitForFirstConsumer" .volumeBindingMode }}
allowVolumeExpansion: true
reclaimPolicy: {{ default "Delete" .reclaimPolicy }}
{{- with .parameters }}
parameters: {{ include "holdfast.texts" . }}
{{- end }}
{{- with .mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- with .allowedTopologies }}
allowedTopologies: {{ toJson . }}
{{- end }}
{{- end }}
