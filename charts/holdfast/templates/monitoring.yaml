{{- $labels := include "holdfast.texts" .Values.monitoring.labels | fromJson }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "holdfast.metadata" (list . "holdfast") }}
  {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "holdfast.metadata" (list . "holdfast") }}
  {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{ .Files.Get "files/alerts.yaml" | fromYaml | toJson }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
{{ include "holdfast.metadata" (list . "holdfast-dashboard") }}
  {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  holdfast.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
