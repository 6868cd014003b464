{{/* With --reuse-values, Helm leaves out the keys that an older chart lacked, so no template may need those. */}}

{{/* Takes a switch that is on by default. */}}
{{- define "holdfast.isOn" -}}
{{ if ne (toString .) "false" }}true{{ end }}
{{- end }}

{{- define "holdfast.isOpenShift" -}}
{{ if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{- define "holdfast.labelsNamespace" -}}
{{- $isOurs := and (hasPrefix "holdfast" .Release.Namespace) (not (include "holdfast.isOpenShift" .)) }}
{{- if kindIs "bool" .Values.labelNamespace | ternary .Values.labelNamespace $isOurs }}true{{ end }}
{{- end }}

{{/* The StorageClasses to make, by their path in the values. */}}
{{- define "holdfast.classes" -}}
{{- $classes := dict }}
{{- range $path, $class := pick .Values.AsMap "storageClass" "availabilityClass" }}
{{- if $class.create }}{{ $_ := set $classes $path $class }}{{ end }}
{{- end }}
{{- range $index, $class := .Values.extraStorageClasses }}
{{- if include "holdfast.isOn" $class.create }}{{ $_ := set $classes (printf "extraStorageClasses[%d]" $index) $class }}{{ end }}
{{- end }}
{{- toJson $classes }}
{{- end }}

{{- define "holdfast.labels" -}}
app.kubernetes.io/name: holdfast
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{/* Takes the context and a name. */}}
{{- define "holdfast.metadata" -}}
metadata:
  name: {{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" (first .) | nindent 4 }}
{{- end }}

{{/* Helm reads every number of a values file as a float, and would print 1000000 as 1e+06. */}}
{{- define "holdfast.text" -}}
{{ kindIs "float64" . | ternary (int64 .) . }}
{{- end }}

{{- define "holdfast.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}
{{- $_ := set $texts $key (include "holdfast.text" $value) }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{- define "holdfast.image" -}}
{{- $tagged := printf "%s:%s" .Values.image.repository (include "holdfast.text" .Values.image.tag) -}}
image: {{ list $tagged (default "" .Values.image.digest | trim) | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the context, the values of the node or of the controller, and our own labels and annotations, which win. */}}
{{- define "holdfast.podMetadata" -}}
{{- $role := index . 1 -}}
labels: {{ include "holdfast.texts" (merge (dict) (index . 2) (include "holdfast.labels" (first .) | fromYaml) (default (dict) $role.podLabels)) }}
annotations: {{ include "holdfast.texts" (merge (dict) (last .) (default (dict) $role.podAnnotations)) }}
{{- end }}

{{/* Takes the context, and the values of the node or of the controller. */}}
{{- define "holdfast.placement" -}}
{{- $role := last . -}}
nodeSelector: {{ include "holdfast.texts" (merge (dict) (default (dict) $role.nodeSelector) (dict "kubernetes.io/os" "linux")) }}
tolerations: {{ toJson $role.tolerations }}
priorityClassName: {{ default "" $role.priorityClassName | quote }}
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "holdfast.probes" -}}
readinessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 3
  timeoutSeconds: 5
# A restart mends nothing that /healthz reports, so these ask only whether the process listens.
startupProbe:
  tcpSocket: {port: http}
  periodSeconds: 1
  failureThreshold: 3600
livenessProbe:
  tcpSocket: {port: http}
  periodSeconds: 20
  timeoutSeconds: 5
{{- end }}
