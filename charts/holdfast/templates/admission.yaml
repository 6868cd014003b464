{{- if .Values.admission.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: holdfast
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
webhooks:
  - name: volumes.holdfast.csi
    admissionReviewVersions: [v1]
    # An eviction from a node that is being drained asks for a move.
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 5
    # A later webhook may add volumes or affinity.
    reinvocationPolicy: IfNeeded
    # The controller adds its caBundle.
    clientConfig:
      service: {namespace: {{ quote .Release.Namespace }}, name: holdfast-controller, port: 9443, path: /admit}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ quote .Release.Namespace }}]}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods, pods/eviction{{ if .Values.admission.requireAcceptance }}, persistentvolumeclaims{{ end }}]
    matchConditions:
      - name: has-claims
        expression: >-
          request.kind.kind != 'Pod' ||
          has(object.spec.volumes) && object.spec.volumes.exists(v, has(v.persistentVolumeClaim) || has(v.ephemeral))
{{- end }}
