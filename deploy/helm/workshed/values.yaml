# The image built from Workshed's Dockerfile. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The name of a Secret whose keys become the server's environment. Required. It must hold WORKSHED_API_KEY and
# WORKSHED_SECRET_KEY, and may hold WORKSHED_UPSTREAM_KEY, PGPASSWORD, AWS_ACCESS_KEY_ID and the like.
secret: ""
# More variables, by name.
env: {}

# A chat-completions base URL. Without one, or backends in `config`, each replica runs the embedded model.
upstream: ""
# A postgresql:// URL, whose password belongs in the Secret. Without one, a single replica keeps a volume.
database: ""
# An s3:// URL. Without one, files go in the database.
blobs: ""
replicas: 1
volume:
  size: 50Gi
  storageClassName: null

# How long runs can continue after a replica gets SIGTERM. Background runs then move to another.
drainSeconds: 300

# Any other settings, as in workshed.toml.
config: {}
# Files next to workshed.toml, by name, such as the one that `config.egress.ca_file` names.
files: {}

sandboxes:
  # By default RELEASE-sandboxes, which the chart creates. The server can start any pod there, so use it for nothing else.
  namespace: ""
  createNamespace: true
  # Any image with /bin/bash and Python 3.11 or later. By default, `image`.
  image: ""
  # For a cluster that enforces no NetworkPolicy. It needs NET_ADMIN in an init container.
  firewall: false
  runtimeClassName: ""
  warmPods: 2
  # The maximum number of pods in the namespace, or 0 for no quota.
  maxPods: 0

service:
  type: ClusterIP
  port: 8700
serviceAccountAnnotations: {}
resources:
  requests:
    cpu: 250m
    memory: 512Mi
nodeSelector: {}
tolerations: []
