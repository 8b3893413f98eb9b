{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "healthmon.name" . }}
  {{- include "healthmon.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # The rules expect job="healthmon".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "healthmon.selector" . | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      honorLabels: true
{{- end }}
