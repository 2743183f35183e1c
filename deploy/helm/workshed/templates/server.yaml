{{- $shared := .Values.database }}
{{- if and (gt (int .Values.replicas) 1) (not $shared) }}
{{- fail "More than one replica needs `database`." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "workshed.selector" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "workshed.selector" . | nindent 6 }}
  strategy:
    {{- if $shared }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else }}
    type: Recreate
    {{- end }}
  template:
    metadata:
      labels: {{- include "workshed.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      enableServiceLinks: false
      # The preStop sleep, the drain, and time to fetch the last files from the sandboxes.
      terminationGracePeriodSeconds: {{ add (int .Values.drainSeconds) 40 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets:
        {{- range .Values.imagePullSecrets }}
        - name: {{ . }}
        {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "workshed.selector" . | nindent 14 }}
      containers:
        - name: server
          image: {{ required "Set `image` to the image built from Workshed's Dockerfile." .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          # It migrates the database before it listens.
          args: [serve, --host=0.0.0.0, --config=/etc/workshed/workshed.toml]
          envFrom:
            - secretRef:
                name: {{ required "Set `secret` to a Secret with WORKSHED_API_KEY and WORKSHED_SECRET_KEY." .Values.secret }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: WORKSHED_ADVERTISE, value: "http://$(POD_IP):8700"}
            # Named, so that a Secret without them stops the pod. Each replica would otherwise generate its own.
            {{- range list "WORKSHED_API_KEY" "WORKSHED_SECRET_KEY" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ $.Values.secret }}, key: {{ . }}}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ $name | quote }}, value: {{ $value | quote }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8700}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 600
          # A replica that has lost the database gets no traffic, but is not restarted: it reconnects by itself.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # New connections keep arriving until every node has removed this pod's endpoint.
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/workshed}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: tmp, emptyDir: {}}
        {{- if $shared }}
        - {name: data, emptyDir: {}}
        {{- else }}
        - {name: data, persistentVolumeClaim: {claimName: {{ .Release.Name }}}}
        {{- end }}
{{- if not $shared }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "workshed.selector" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.volume.storageClassName }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.volume.size }}
{{- else if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "workshed.selector" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "workshed.selector" . | nindent 6 }}
{{- end }}
