{{- if .Values.secrets }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "healthmon.secretName" . }}
  {{- include "healthmon.metadata" . | nindent 2 }}
stringData:
  {{- range $name, $value := .Values.secrets }}
  {{ $name | quote }}: {{ include "healthmon.text" (dict "name" (print "secrets." $name) "value" $value) | quote }}
  {{- end }}
{{- end }}
