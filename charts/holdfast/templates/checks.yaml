{{- /* This file makes no object. It refuses values that the schema could refuse only by quoting a pattern. */}}
{{- $spellings := .Files.Get "files/spellings.yaml" | fromYaml }}
{{- /* Each entry has a value's path, the value, and its spelling. */}}
{{- $checks := list
  (list "logLevel" .Values.logLevel $spellings.logLevel)
  (list "controller.certificateLifetime" .Values.controller.certificateLifetime $spellings.duration)
  (list "controller.orphanGracePeriod" .Values.controller.orphanGracePeriod $spellings.duration)
  (list "mountRecovery.gracePeriod" .Values.mountRecovery.gracePeriod $spellings.duration) }}
{{- $moves := default (dict) .Values.moves }}
{{- if hasKey $moves "maxDrainDelay" }}
{{- $checks = append $checks (list "moves.maxDrainDelay" $moves.maxDrainDelay $spellings.duration) }}
{{- end }}
{{- $throttled := dict "moves" $moves }}
{{- $repositoryNames := list }}
{{- range $name, $repository := .Values.backupRepositories }}
{{- with $repository }}
{{- $_ := set $throttled (printf "backupRepositories.%s" $name) . }}
{{- $repositoryNames = append $repositoryNames $name }}
{{- end }}
{{- end }}
{{- range $path, $settings := $throttled }}
{{- if hasKey $settings "bandwidth" }}
{{- $checks = append $checks (list (printf "%s.bandwidth" $path) $settings.bandwidth $spellings.parameters.writeBandwidth) }}
{{- $bandwidth := include "holdfast.text" $settings.bandwidth }}
{{- if regexMatch `(?i)^\s*(\d{1,6}|\d{1,2}\s*ki?)\s*b?(/s)?\s*$` $bandwidth }}
{{- fail (printf "%s.bandwidth is %q, which is below 1M a second; give a unit, as in 200Mi" $path $bandwidth) }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.image.digest }}
{{- $checks = append $checks (list "image.digest" . $spellings.digest) }}
{{- end }}
{{- with (default (dict) .Values.autoscaling).newNodeCapacity }}
{{- $checks = append $checks (list "autoscaling.newNodeCapacity" . $spellings.size) }}
{{- end }}

{{- if not (has (dig "updateStrategy" "rollingUpdate" "maxSurge" 0 .Values.node | toString) (list "0" "0%")) }}
{{- fail "node.updateStrategy has a maxSurge, but a node can run only one agent at a time; use maxUnavailable" }}
{{- end }}

{{- $poolsByPath := dict "pools" .Values.pools }}
{{- range $index, $group := .Values.nodeGroups }}
{{- $_ := set $poolsByPath (printf "nodeGroups[%d].pools" $index) $group.pools }}
{{- end }}
{{- $poolNames := list }}
{{- range $path, $pools := $poolsByPath }}
{{- range $name, $pool := $pools }}
{{- with $pool }}
{{- $poolNames = append $poolNames (trim $name | lower) }}
{{- range $key, $spelling := dict "location" "location" "reserve" "reserve" "quarantineFor" "duration" "keepMovedFor" "duration" }}
{{- if hasKey $pool $key }}
{{- $checks = append $checks (list (printf "%s.%s.%s" $path $name $key) (get $pool $key) (get $spellings $spelling)) }}
{{- end }}
{{- end }}
{{- range $key, $spelling := dict "path" "device" "minSize" "size" "maxSize" "size" }}
{{- if hasKey (default (dict) $pool.disks) $key }}
{{- $checks = append $checks (list (printf "%s.%s.disks.%s" $path $name $key) (get $pool.disks $key) (get $spellings $spelling)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- $parameters := dict }}
{{- range $key, $spelling := $spellings.parameters }}
{{- $_ := set $parameters (lower $key) $spelling }}
{{- end }}
{{- $classNames := list }}
{{- range $path, $class := include "holdfast.classes" . | fromJson }}
{{- if has $class.name $classNames }}
{{- fail (printf "two StorageClasses are named %s; give each a name of its own" $class.name) }}
{{- end }}
{{- $classNames = append $classNames $class.name }}
{{- range $given, $value := $class.parameters }}
{{- $at := printf "%s.parameters.%s" $path $given }}
{{- $key := trim $given | lower }}
{{- if and (eq $key "csi.storage.k8s.io/fstype") $value }}
{{- $key = "fstype" }}
{{- end }}
{{- if hasKey $parameters $key }}
{{- $checks = append $checks (list $at $value (get $parameters $key)) }}
{{- else if not (hasPrefix "csi.storage.k8s.io/" $key) }}
{{- fail (printf "%s is not a parameter; use one of %s" $at (keys $spellings.parameters | sortAlpha | join ", ")) }}
{{- end }}
{{- if and (eq $key "pool") (not (has (include "holdfast.text" $value | trim | lower) $poolNames)) }}
{{- fail (printf "%s is %q, but no node has such a pool; name one of %s" $at (toString $value) (uniq $poolNames | sortAlpha | join ", ")) }}
{{- end }}
{{- if and (eq $key "backuprepository") (not (has (include "holdfast.text" $value | trim | lower) $repositoryNames)) }}
{{- fail (printf "%s is not the name of one of backupRepositories" $at) }}
{{- end }}
{{- /* YAML has already turned 0770 into 504, which looks like an octal mode too, though of no use to its owner. */}}
{{- if and (eq $key "mode") (not (kindIs "string" $value)) (eq (mod (div $value 64) 8) 7) (not (regexMatch "7..$" (include "holdfast.text" $value))) }}
{{- fail (printf "%s has been read as the number %v; put the mode in quotes, as in \"0770\"" $at $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $checks }}
{{- $text := include "holdfast.text" (index . 1) | trim }}
{{- $spelling := last . }}
{{- $bare := trimSuffix (default "" $spelling.suffix) $text | trim }}
{{- $other := default $spelling (get $spellings (default "" $spelling.or)) }}
{{- if not (regexMatch (printf "^((%s)|(%s))$" $spelling.pattern $other.pattern) $bare) }}
{{- fail (printf "%s is %q; it must be %s" (first .) $text $spelling.expected) }}
{{- end }}
{{- end }}
