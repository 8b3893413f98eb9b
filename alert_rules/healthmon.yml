# Trouble that healthmon cannot report itself. Load this file however you page.
# An unreadable source has no rule here, because it is an incident. The scrape job must be called `healthmon`.
groups:
  - name: healthmon-itself
    rules:
      # A poll that hangs clears `healthmon_healthy` but not `healthmon_alerting`, because it pages as `source_down`.
      - alert: HealthmonDown
        expr: |
          (
            group by (namespace) (last_over_time(up{job="healthmon"}[1d]))
            unless on (namespace) healthmon_alerting == 1
          )
          or group(absent_over_time(up{job="healthmon"}[1d]))
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: healthmon is down, so no failure will page
          description: For 5 minutes no replica has been able to evaluate alerts for all sources.
          runbook: docs/runbooks.md#healthmondown

      # Metrics are made on change, so a process that hangs goes on serving its last ones.
      - alert: HealthmonFrozen
        expr: |
          group by (namespace) (
            healthmon_polls_total == healthmon_polls_total offset 15m
            and ignoring (source) healthmon_healthy == 1
            unless on (namespace, source) healthmon_incident_open{kind="source_down"}
            or
            healthmon_last_update_timestamp_seconds == healthmon_last_update_timestamp_seconds offset 15m
            and healthmon_alerting == 1
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: healthmon has stopped polling
          description: It answers scrapes, but has not finished a poll of some source for 15 minutes.
          runbook: docs/runbooks.md#healthmonfrozen

      # Route this alert to a receiver that does not depend on healthmon's channels.
      - alert: HealthmonPageUndelivered
        expr: max by (namespace) (healthmon_undelivered_pages) > 0
        keep_firing_for: 2m
        labels:
          severity: critical
        annotations:
          summary: A healthmon page has reached nobody
          description: Every channel has failed to deliver it. Run `healthmon outbox` to read it.
          runbook: docs/runbooks.md#healthmonpageundelivered

      - alert: HealthmonChannelStuck
        expr: max by (namespace, channel) (healthmon_outbox_age_seconds) > 600
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: healthmon cannot deliver to {{ $labels.channel }}
          description: A message has waited for more than 10 minutes.
          runbook: docs/runbooks.md#healthmonchannelstuck

      - alert: HealthmonReplicaDown
        expr: |
          group by (namespace, instance) (up{job="healthmon"} == 0 or healthmon_healthy == 0)
          and on (namespace) (healthmon_on_duty == 1 and healthmon_healthy == 1)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The healthmon replica {{ $labels.instance }} is down or unhealthy
          description: Another replica is on duty, so pages still go out.
          runbook: docs/runbooks.md#healthmonreplicadown
