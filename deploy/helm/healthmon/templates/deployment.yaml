{{- $onVolume := include "healthmon.onVolume" . }}
{{- if and $onVolume (gt (int .Values.replicas) 1) }}
{{- fail "a SQLite store admits one replica; set config.store to a PostgreSQL URL" }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "healthmon.name" . }}
  {{- include "healthmon.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    type: {{ if $onVolume }}Recreate{{ else }}RollingUpdate{{ end }}
  selector:
    matchLabels:
      {{- include "healthmon.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "healthmon.selector" . | nindent 8 }}
      annotations:
        # healthmon reads its config only at start.
        checksum/config: {{ list .Values.config .Values.secrets | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: healthmon
          {{- $tag := dict "name" "image.tag" "value" (.Values.image.tag | default .Chart.AppVersion) }}
          image: "{{ .Values.image.repository }}:{{ include "healthmon.text" $tag }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          envFrom:
            - secretRef:
                name: {{ include "healthmon.secretName" . }}
          ports:
            - {name: http, containerPort: 9750}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            # A hung poll fails /healthz after max(120 s, 4 polls), and pages after max(300 s, 10 polls). A restart
            # resets both timers, so it must wait for the difference, and then 300 s for the delivery of the page.
            {{- $restartDelay := add (max 180 (mul 6 (include "healthmon.pollSeconds" .))) 300 }}
            failureThreshold: {{ add (div $restartDelay 15) 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/healthmon, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $onVolume }}
            - {name: store, mountPath: /var/lib/healthmon}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "healthmon.name" . }}
        - {name: tmp, emptyDir: {}}
        {{- if $onVolume }}
        - name: store
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "healthmon.name" .) }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $key }}:
        {{- toYaml $value | nindent 8 }}
      {{- end }}
      {{- end }}
