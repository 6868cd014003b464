apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "holdfast.metadata" (list . "holdfast-node") }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [holdfast-peer-trust], verbs: [get]}
  - {apiGroups: [""], resources: [services], resourceNames: [holdfast-controller], verbs: [get]}
  {{- if include "holdfast.isOpenShift" . }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "holdfast.metadata" (list . "holdfast-controller") }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [holdfast-peer-authority], verbs: [get, patch]}
  # Each move has a ConfigMap, and so has each PV while it is replaced.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [holdfast-controller], verbs: [get, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, patch, delete]}
  {{- if include "holdfast.labelsNamespace" . }}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [{{ quote .Release.Namespace }}], verbs: [get, patch]}
  {{- end }}
  {{- if and (include "holdfast.isOpenShift" .) .Values.controller.hostNetwork }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [hostnetwork-v2], verbs: [use]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdfast-controller
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  # It deletes only a claim that an operator has abandoned.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  # To know which claims belong together, where the agents are, and to free the Pods of a lost node.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  # To evict the Pods of a volume that moves, and to lift the scheduling gates of their successors.
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # To take a pool's label off a node that no longer has the pool, and to keep autoscalers off data.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, volumeattributesclasses], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents], verbs: [get, list, watch, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get]}
  - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, patch]}
  - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotcontents/status], verbs: [patch]}
  - {apiGroups: [groupsnapshot.storage.k8s.io], resources: [volumegroupsnapshotclasses], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], resourceNames: [holdfast], verbs: [get, patch]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdfast-controller
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdfast-controller}
subjects:
  - {kind: ServiceAccount, name: holdfast-controller, namespace: {{ quote .Release.Namespace }}}
{{- range list "holdfast-node" "holdfast-controller" }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "holdfast.metadata" (list $ .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "holdfast.metadata" (list $ .) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ . }}}
subjects:
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
