{{- $controller := .Values.controller }}
{{- $autoscaling := default (dict) .Values.autoscaling }}
{{- $ports := merge (dict) (default (dict) $controller.ports) (dict "http" 9809 "peer" 9810 "admission" 9443) }}
{{- $selector := dict "app.kubernetes.io/name" "holdfast" "app.kubernetes.io/component" "controller" }}
{{- /* With a surge alone, an update would wait for ever where only one replica finds a node. */}}
{{- $unavailable := or (gt (int $controller.replicas) 1) $controller.hostNetwork | empty | ternary 0 1 }}
{{- $strategy := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" 1 "maxUnavailable" $unavailable) }}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "DoNotSchedule" }}
{{- $selection := dict "labelSelector" (dict "matchLabels" $selector) "matchLabelKeys" (list "pod-template-hash") }}
apiVersion: apps/v1
kind: Deployment
{{ include "holdfast.metadata" (list . "holdfast-controller") }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  strategy: {{ default $strategy $controller.updateStrategy | toJson }}
  template:
    metadata:
      {{- include "holdfast.podMetadata" (list . $controller $selector (dict)) | nindent 6 }}
    spec:
      serviceAccountName: holdfast-controller
      {{- include "holdfast.placement" (list . $controller) | nindent 6 }}
      {{- with $controller.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- with hasKey $controller "topologySpreadConstraints" | ternary $controller.topologySpreadConstraints (list $spread) }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ hasKey . "labelSelector" | ternary . (merge (dict) . $selection) | toJson }}
        {{- end }}
      {{- end }}
      {{- if $controller.hostNetwork }}
      hostNetwork: true
      {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- /* OpenShift refuses any user but the one that it assigns. */}}
        {{- if not (include "holdfast.isOpenShift" .) }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        {{- if and (lt (min $ports.http $ports.peer $ports.admission) 1024) (not $controller.hostNetwork) }}
        sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "0"}]
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: holdfast
          {{- include "holdfast.image" . | nindent 10 }}
          args:
            - controller
            - --endpoint=unix:///run/holdfast/csi.sock
            - --http-address=[::]:{{ $ports.http }}
            - --peer-address=[::]:{{ $ports.peer }}
            - --admission-address=[::]:{{ $ports.admission }}
            - --deny-missing-claims={{ .Values.admission.denyMissingClaims }}
            - --require-acceptance={{ .Values.admission.requireAcceptance }}
            - --protect-nodes={{ include "holdfast.isOn" $autoscaling.protectNodes | default false }}
            {{- with include "holdfast.text" (dig "newNodeCapacity" "" $autoscaling) }}
            - {{ printf "--new-node-capacity=%s" . | quote }}
            {{- end }}
            {{- with include "holdfast.text" (dig "maxDrainDelay" "1h" (default (dict) .Values.moves)) }}
            - {{ printf "--max-drain-delay=%s" . | quote }}
            {{- end }}
            - --label-namespace={{ include "holdfast.labelsNamespace" . | default false }}
            - {{ printf "--certificate-lifetime=%v" .Values.controller.certificateLifetime | quote }}
            - {{ printf "--orphan-grace-period=%v" .Values.controller.orphanGracePeriod | quote }}
            - {{ printf "--log-level=%s" .Values.logLevel | quote }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.controller.resources }}
          ports:
            - {name: http, containerPort: {{ $ports.http }}}
            - {name: peer, containerPort: {{ $ports.peer }}}
            - {name: admission, containerPort: {{ $ports.admission }}}
          {{- include "holdfast.probes" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /run/holdfast}
      volumes:
        - {name: socket, emptyDir: {}}
{{- if include "holdfast.isOn" $controller.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "holdfast.metadata" (list . "holdfast-controller") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
---
apiVersion: v1
kind: Service
{{ include "holdfast.metadata" (list . "holdfast-controller") }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 9809, targetPort: http}
    - {name: peer, port: 9810, targetPort: peer}
    - {name: admission, port: 9443, targetPort: admission}
---
# The controller fills these three. They are made here so that it needs no right to any other Secret.
apiVersion: v1
kind: Secret
{{ include "holdfast.metadata" (list . "holdfast-peer-authority") }}
---
apiVersion: v1
kind: ConfigMap
{{ include "holdfast.metadata" (list . "holdfast-peer-trust") }}
---
apiVersion: v1
kind: ConfigMap
{{ include "holdfast.metadata" (list . "holdfast-abandoned") }}
