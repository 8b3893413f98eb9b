apiVersion: v1
kind: Service
metadata:
  name: {{ include "healthmon.name" . }}
  {{- include "healthmon.metadata" . | nindent 2 }}
spec:
  {{- if eq (int .Values.replicas) 1 }}
  # A hung poll fails the readiness probe, and the links in its page must still work.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "healthmon.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 9750, targetPort: http}
