{{- $rest := dict "name" "" "nodeSelector" (dict) "pools" (dict) }}
{{- /* The ways for a node to be in none of the groups so far, each a list of expressions. */}}
{{- $outside := list (list) }}
{{- $names := list }}
{{- $ports := merge (dict) (default (dict) .Values.node.ports) (dict "http" 9809 "peer" 9810) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- range $group := append (default (list) .Values.nodeGroups) $rest }}
{{- $name := trimSuffix "-" (printf "holdfast-node-%s" $group.name) }}
{{- if has $name $names }}
{{- fail (printf "two nodeGroups are named %s; give each a name of its own" $group.name) }}
{{- end }}
{{- $names = append $names $name }}
{{- $inside := list }}
{{- $beyond := list }}
{{- range $key, $value := $group.nodeSelector }}
{{- $values := list (include "holdfast.text" $value) }}
{{- $inside = append $inside (dict "key" $key "operator" "In" "values" $values) }}
{{- range $outside }}
{{- $beyond = append $beyond (append . (dict "key" $key "operator" "NotIn" "values" $values)) }}
{{- end }}
{{- end }}
{{- if gt (len $beyond) 256 }}
{{- fail "the nodeSelectors of nodeGroups have too many keys; select each group by one label" }}
{{- end }}
{{- $pools := dict }}
{{- range list $.Values.pools $group.pools }}
{{- range $pool, $settings := . }}
{{- $_ := unset $pools $pool }}
{{- with $settings }}
{{- $texts := include "holdfast.texts" (omit . "disks") | fromJson }}
{{- with .disks }}
{{- $_ := set $texts "disks" (include "holdfast.texts" . | fromJson) }}
{{- end }}
{{- $_ := set $pools $pool $texts }}
{{- end }}
{{- end }}
{{- end }}
{{- $directories := list }}
{{- $hasLvm := false }}
{{- range $pools }}
{{- if .location | trim | lower | hasPrefix "lvm" }}
{{- $hasLvm = true }}
{{- else }}
{{- $directories = append $directories (splitn ":" 2 .location)._1 }}
{{- end }}
{{- end }}
{{- $config := dict "kubeletDir" $.Values.kubeletDir "stateDir" $.Values.stateDir "logLevel" $.Values.logLevel "pools" $pools "mountRecovery" $.Values.mountRecovery }}
{{- /* Defaults are left out, because an older agent that restarts during an upgrade refuses unknown keys. */}}
{{- $moves := include "holdfast.texts" (default (dict) $.Values.moves) | fromJson }}
{{- range $key, $default := dict "bandwidth" "unlimited" "atOnce" "2" }}
{{- if ne (default $default (get $moves $key)) $default }}
{{- $_ := merge $config (dict "moves" (pick $moves $key)) }}
{{- end }}
{{- end }}
{{- $repositories := dict }}
{{- range $repository, $settings := $.Values.backupRepositories }}
{{- with $settings }}
{{- $_ := set $repositories $repository . }}
{{- $entry := set (include "holdfast.texts" (omit . "secretName") | fromJson) "secretDir" (printf "/var/run/secrets/holdfast-backups/%s" $repository) }}
{{- $_ := merge $config (dict "backupRepositories" (dict $repository $entry)) }}
{{- end }}
{{- end }}
{{- with $.Values.ioCgroup }}
{{- $_ := set $config "ioCgroup" . }}
{{- end }}
{{- $affinity := deepCopy (default (dict) $.Values.node.affinity) }}
{{- if $.Values.nodeGroups }}
{{- /* A node must meet one of the user's terms and one of the group's. */}}
{{- $terms := list }}
{{- range $term := dig "nodeAffinity" $required "nodeSelectorTerms" (list (dict)) $affinity }}
{{- range $outside }}
{{- $terms = append $terms (set (deepCopy $term) "matchExpressions" (concat (default (list) $term.matchExpressions) . $inside)) }}
{{- end }}
{{- end }}
{{- $_ := set $affinity "nodeAffinity" (set (default (dict) $affinity.nodeAffinity) $required (dict "nodeSelectorTerms" $terms)) }}
{{- end }}
{{- /* A node with no pool needs no agent. */}}
{{- if $pools }}
---
apiVersion: v1
kind: ConfigMap
{{ include "holdfast.metadata" (list $ $name) }}
data:
  config.toml: |
    {{- toToml $config | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "holdfast.metadata" (list $ $name) }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast
      holdfast.csi/agents: {{ $name }}
  updateStrategy: {{ default (dict "rollingUpdate" (dict "maxUnavailable" "10%")) $.Values.node.updateStrategy | toJson }}
  template:
    metadata:
      {{- $labels := dict "app.kubernetes.io/component" "node" "holdfast.csi/agents" $name }}
      {{- $annotations := dict "holdfast.csi/config-digest" (toToml $config | sha256sum) }}
      {{- include "holdfast.podMetadata" (list $ $.Values.node $labels $annotations) | nindent 6 }}
    spec:
      serviceAccountName: holdfast-node
      # To compare its mounts with kubelet's, and to name what holds a volume.
      hostPID: true
      {{- include "holdfast.placement" (list $ $.Values.node) | nindent 6 }}
      {{- with $affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      containers:
        - name: holdfast
          {{- include "holdfast.image" $ | nindent 10 }}
          args:
            - node
            - --node-id=$(NODE_NAME)
            - --http-address=[::]:{{ $ports.http }}
            - --peer-address=[::]:{{ $ports.peer }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          securityContext:
            privileged: true
          resources: {{ toJson $.Values.node.resources }}
          ports:
            - {name: http, containerPort: {{ $ports.http }}}
            - {name: peer, containerPort: {{ $ports.peer }}}
          {{- include "holdfast.probes" $ | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/holdfast, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/holdfast, readOnly: true}
            - {name: kubelet, mountPath: {{ clean $.Values.kubeletDir | quote }}, mountPropagation: Bidirectional}
            - {name: state, mountPath: {{ clean $.Values.stateDir | quote }}}
            {{- if $.Values.ioCgroup }}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            {{- end }}
            {{- if $hasLvm }}
            # For the links in /dev/disk, and to take turns with the host's own LVM.
            - {name: devices, mountPath: /dev}
            - {name: lvm-locks, mountPath: /run/lock/lvm}
            {{- end }}
            {{- range $index, $directory := $directories }}
            # HostToContainer, so that a disk that is mounted there late is seen.
            - {name: pool-{{ $index }}, mountPath: {{ trim $directory | clean | quote }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- range $repository, $settings := $repositories }}
            {{- $key := sha256sum $repository | trunc 12 }}
            - {name: backup-secret-{{ $key }}, mountPath: {{ printf "/var/run/secrets/holdfast-backups/%s" $repository | quote }}, readOnly: true}
            {{- if hasPrefix "/" (default "" $settings.location) }}
            - {name: backup-{{ $key }}, mountPath: {{ clean $settings.location | quote }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: holdfast.csi, expirationSeconds: 3600}
        - name: kubelet
          hostPath: {path: {{ clean $.Values.kubeletDir | quote }}, type: Directory}
        - name: state
          hostPath: {path: {{ clean $.Values.stateDir | quote }}, type: DirectoryOrCreate}
        {{- if $.Values.ioCgroup }}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- end }}
        {{- if $hasLvm }}
        - name: devices
          hostPath: {path: /dev, type: Directory}
        - name: lvm-locks
          hostPath: {path: /run/lock/lvm, type: DirectoryOrCreate}
        {{- end }}
        {{- range $index, $directory := $directories }}
        - name: pool-{{ $index }}
          hostPath: {path: {{ trim $directory | clean | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- range $repository, $settings := $repositories }}
        {{- $key := sha256sum $repository | trunc 12 }}
        # A missing Secret must fail backups, and not keep the agent from starting.
        - name: backup-secret-{{ $key }}
          secret: {secretName: {{ $settings.secretName | quote }}, optional: true, defaultMode: 256}
        {{- if hasPrefix "/" (default "" $settings.location) }}
        - name: backup-{{ $key }}
          hostPath: {path: {{ clean $settings.location | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- end }}
{{- end }}
{{- $outside = $beyond }}
{{- end }}
