{{- define "healthmon.name" -}}
{{- ternary .Release.Name (printf "%s-healthmon" .Release.Name) (contains "healthmon" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "healthmon.secretName" -}}
{{- .Values.secretName | default (include "healthmon.name" .) -}}
{{- end }}

{{- define "healthmon.selector" -}}
app.kubernetes.io/name: healthmon
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "healthmon.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "healthmon.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Not empty if the store is a file, which needs a volume and admits one process. */}}
{{- define "healthmon.onVolume" -}}
{{- if hasPrefix "sqlite" (.Values.config.store | default "sqlite") }}true{{ end -}}
{{- end }}

{{- define "healthmon.config" -}}
{{- $defaults := dict "store" "sqlite:////var/lib/healthmon/healthmon.db" -}}
{{- merge (dict "listen" "0.0.0.0:9750") .Values.config $defaults | toYaml -}}
{{- end }}

{{/*
The text of `.value`, which is the value `.name`. Helm reads an unquoted number in a values file as a float, and would
print 12345678 as 1.2345678e+07. The original text of a fraction, a very large integer or a boolean is not recoverable.
*/}}
{{- define "healthmon.text" -}}
{{- if or (kindIs "string" .value) (kindIs "int64" .value) -}}
{{- .value -}}
{{- else if and (kindIs "float64" .value) (eq (floor .value) .value) (lt -9e15 .value) (lt .value 9e15) -}}
{{- int64 .value -}}
{{- else -}}
{{- fail (printf "%s: expected a string, got a value of kind %s; put it in quotes" .name (kindOf .value)) -}}
{{- end -}}
{{- end }}

{{/* `config.poll` in seconds. The value of a ${VARIABLE} is unknown here, so it is assumed to be 10 minutes. */}}
{{- define "healthmon.pollSeconds" -}}
{{- $poll := .Values.config.poll | default "15s" | toString -}}
{{- $secondsByUnit := dict "w" 604800 "d" 86400 "h" 3600 "m" 60 "s" 1 "" 1 "ms" 0.001 -}}
{{- $seconds := 0 -}}
{{- range regexFindAll "[0-9.]+ *[a-z]*" (ternary "10m" $poll (contains "${" $poll)) -1 -}}
{{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" .) (get $secondsByUnit (regexFind "[a-z]+" .))) -}}
{{- end -}}
{{- int64 (ceil $seconds) -}}
{{- end }}
