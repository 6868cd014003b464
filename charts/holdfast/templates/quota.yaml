{{- $critical := list }}
{{- range list .Values.node .Values.controller }}
{{- if hasPrefix "system-" (default "" .priorityClassName) }}
{{- $critical = append $critical .priorityClassName }}
{{- end }}
{{- end }}
{{- if and $critical (ne .Release.Namespace "kube-system") (include "holdfast.isOn" .Values.resourceQuota) }}
# GKE admits Pods of these priorities only in a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
{{ include "holdfast.metadata" (list . "holdfast-critical-pods") }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ uniq $critical | toJson }}}
{{- end }}
