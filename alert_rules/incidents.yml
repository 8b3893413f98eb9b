# Load this file only if Alertmanager does your paging. If healthmon's own channels page too, everyone is paged twice.
groups:
  - name: healthmon-incidents
    rules:
      # An incident's kind and name can change, and so can the replica that exports it, so none of them is a label.
      # While no replica can say that the incident is over, the alert feeds on itself.
      - alert: HealthmonIncident
        expr: |
          group by (namespace, incident, team, source) (
            healthmon_incident_open
            or
            (
              ALERTS{alertname="HealthmonIncident", alertstate="firing"}
              unless on (namespace) (healthmon_on_duty == 1 and healthmon_healthy == 1)
            )
          )
        # A replica that has just come on duty needs a moment to load the open incidents.
        keep_firing_for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $series := printf "healthmon_incident_open{incident=%q}" $labels.incident -}}
            {{ with printf "%s or last_over_time(%s[1d])" $series $series | query }}{{ with first . -}}
            {{ .Labels.kind }}{{ if .Labels.workflow }}: {{ .Labels.project }}/{{ .Labels.workflow }}{{ end -}}
            {{ end }}{{ end }} on {{ $labels.source }}
          description: Run `healthmon explain {{ $labels.incident }}` for the cause and what it holds up.
          runbook: docs/runbooks.md#healthmonincident
