apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "workshed.selector" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "workshed.selector" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "workshed.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
