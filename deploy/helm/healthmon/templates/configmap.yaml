apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "healthmon.name" . }}
  {{- include "healthmon.metadata" . | nindent 2 }}
data:
  healthmon.yaml: |
    {{- include "healthmon.config" . | nindent 4 }}
