# No image is published: build deploy/Dockerfile and push it to your own registry.
image:
  repository: healthmon
  tag: ""  # the chart's appVersion by default
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More than one needs `config.store` on PostgreSQL 14 or later.
replicas: 1

# healthmon.yaml. The chart sets `listen`. Without `store`, it keeps a SQLite store on a volume.
# This ends up in a ConfigMap, so write each secret as ${NAME}. Helm reads a bare `on` as true: write "on".
config:
  token: ${HEALTHMON_TOKEN}
  sources:
    - name: scheduler
      url: ${SCHEDULER_URL}

# The Secret whose keys become those variables. It is named after the release by default.
secretName: ""
# If this has entries, the chart creates that Secret from them. Otherwise create it yourself.
# Quote the values: YAML reads 0123 as the octal number 83, and 1e3 as 1000.
secrets: {}

persistence:
  size: 10Gi
  storageClass: ""
  existingClaim: ""

# These two need the Prometheus Operator. Its selectors usually ask for a label such as {release: prometheus}.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  # Page through Alertmanager. Leave it off if healthmon's own channels page, or everyone is paged twice.
  incidents: false
  labels: {}

# 20,000 workflows are meant to fit in 1 GB.
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 2Gi}

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
# For a database's CA certificate, say.
extraVolumes: []
extraVolumeMounts: []
