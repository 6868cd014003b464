apiVersion: apps/v1
kind: Deployment
{{ include "holdfast.metadata" (list . "holdfast-controller") }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: &controller
      app.kubernetes.io/name: holdfast
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        {{- include "holdfast.labels" . | nindent 8 }}
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: holdfast-controller
      {{- include "holdfast.placement" (list . .Values.controller) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: holdfast
          {{- include "holdfast.image" . | nindent 10 }}
          args:
            - controller
            - --endpoint=unix:///run/holdfast/csi.sock
            - --http-address=[$(POD_IP)]:9809
            - --peer-address=[$(POD_IP)]:9810
            - --admission-address=[$(POD_IP)]:9443
            - --deny-missing-claims={{ .Values.admission.denyMissingClaims }}
            - --require-acceptance={{ .Values.admission.requireAcceptance }}
            - {{ printf "--certificate-lifetime=%s" .Values.controller.certificateLifetime | quote }}
            - {{ printf "--orphan-grace-period=%s" .Values.controller.orphanGracePeriod | quote }}
            - {{ printf "--log-level=%s" .Values.logLevel | quote }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson .Values.controller.resources }}
          ports:
            - {name: http, containerPort: 9809}
            - {name: peer, containerPort: 9810}
            - {name: admission, containerPort: 9443}
          {{- include "holdfast.probes" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /run/holdfast}
      volumes:
        - {name: socket, emptyDir: {}}
---
apiVersion: v1
kind: Service
{{ include "holdfast.metadata" (list . "holdfast-controller") }}
spec:
  selector:
    app.kubernetes.io/name: holdfast
    app.kubernetes.io/component: controller
  ports:
    - {name: http, port: 9809, targetPort: http}
    - {name: peer, port: 9810, targetPort: peer}
    - {name: admission, port: 9443, targetPort: admission}
---
# The controller fills these three. They are made here so that it needs no right to any other.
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
