{{- define "workshed.selector" -}}
app.kubernetes.io/name: workshed
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "workshed.sandboxNamespace" -}}
{{ .Values.sandboxes.namespace | default (printf "%s-sandboxes" .Release.Name) }}
{{- end }}

{{- define "workshed.config" -}}
{{- $values := .Values }}
{{- $pods := dict
  "image" ($values.sandboxes.image | default $values.image)
  "namespace" (include "workshed.sandboxNamespace" .)
  "image_pull_policy" $values.imagePullPolicy
  "image_pull_secrets" $values.imagePullSecrets
  "warm_pods" $values.sandboxes.warmPods }}
{{- if $values.sandboxes.firewall }}{{ $_ := set $pods "firewall_image" $values.image }}{{ end }}
{{- with $values.sandboxes.runtimeClassName }}{{ $_ := set $pods "runtime_class" . }}{{ end }}
{{- $config := dict "kubernetes" $pods "agent" (dict "drain_seconds" $values.drainSeconds) }}
{{- with $values.upstream }}{{ $_ := set $config "model" (dict "upstream" .) }}{{ end }}
{{- with $values.database }}{{ $_ := set $config "database" . }}{{ end }}
{{- with $values.blobs }}{{ $_ := set $config "blobs" . }}{{ end }}
{{- $config = mergeOverwrite $config (deepCopy $values.config) }}
{{- include "workshed.restoreIntegers" $config }}
{{- toToml $config }}
{{- end }}

{{/* Helm reads every number as a float, and the server rejects 2.0 as an integer. This mutates its argument. */}}
{{- define "workshed.restoreIntegers" -}}
{{- $table := . }}
{{- range $key, $value := . }}
{{- if or (kindIs "map" $value) (kindIs "slice" $value) }}
{{- include "workshed.restoreIntegers" $value }}
{{- else if and (kindIs "map" $table) (kindIs "float64" $value) (eq $value (floor $value)) }}
{{- $_ := set $table $key (int64 $value) }}
{{- end }}
{{- end }}
{{- end }}
