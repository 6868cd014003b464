{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "holdfast.metadata" (list $ "holdfast") }}
spec:
  podSelector:
    matchLabels: &holdfast
      app.kubernetes.io/name: holdfast
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: peer}]
      {{- /* A controller on its node's network has no Pod's address to be selected by. */}}
      {{- if not $.Values.controller.hostNetwork }}
      from:
        - podSelector:
            matchLabels: *holdfast
      {{- end }}
    - ports: [{port: http}]
      {{- with .httpFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: admission}]
      {{- with .admissionFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
