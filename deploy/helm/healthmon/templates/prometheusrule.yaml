{{- if .Values.prometheusRule.enabled }}
{{- $groups := (.Files.Get "rules/healthmon.yml" | fromYaml).groups }}
{{- if .Values.prometheusRule.incidents }}
{{- $groups = concat $groups (.Files.Get "rules/incidents.yml" | fromYaml).groups }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "healthmon.name" . }}
  {{- include "healthmon.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- required "rules/ must hold the files of alert_rules/; check out the repository with its symbolic links" $groups | toYaml | nindent 4 }}
{{- end }}
