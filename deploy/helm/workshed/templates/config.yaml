apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "workshed.selector" . | nindent 4 }}
data:
  workshed.toml: {{ include "workshed.config" . | quote }}
  {{- range $name, $content := .Values.files }}
  {{ $name | quote }}: {{ $content | quote }}
  {{- end }}
