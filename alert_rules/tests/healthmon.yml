# promtool test rules alert_rules/tests/*.yml
rule_files: [../healthmon.yml]
evaluation_interval: 1m
tests:
  - name: the only replica pages after five minutes down, and does not warn as well
    interval: 1m
    input_series:
      - {series: &up 'up{job="healthmon", instance="a"}', values: 1 1 0x30}
      - {series: &on_duty 'healthmon_on_duty{job="healthmon", instance="a"}', values: 1 1 stale}
      - {series: &healthy 'healthmon_healthy{job="healthmon", instance="a"}', values: 1 1 stale}
      - {series: &alerting 'healthmon_alerting{job="healthmon", instance="a"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: HealthmonDown, eval_time: 6m, exp_alerts: []}
      - alertname: HealthmonDown
        eval_time: 7m
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: healthmon is down, so no failure will page
              description: For 5 minutes no replica has been able to evaluate alerts for all sources.
              runbook: docs/runbooks.md#healthmondown
      - {alertname: HealthmonReplicaDown, eval_time: 30m, exp_alerts: []}

  - name: a scrape job that never had a target pages
    interval: 1m
    alert_rule_test:
      - {alertname: HealthmonDown, eval_time: 4m, exp_alerts: []}
      - {alertname: HealthmonDown, eval_time: 5m, exp_alerts: *down}

  - name: a poll that hangs does not page again, but a store that fails while that source is down does
    interval: 1m
    input_series:
      - {series: *up, values: 1x30}
      - {series: *on_duty, values: 1x30}
      - {series: *healthy, values: 0x30}
      - {series: *alerting, values: 1x9 0x20}
      - {series: &source_down 'healthmon_incident_open{kind="source_down", source="ds"}', values: 1x30}
    alert_rule_test:
      - {alertname: HealthmonDown, eval_time: 14m, exp_alerts: []}
      - {alertname: HealthmonDown, eval_time: 15m, exp_alerts: *down}

  - name: a spare replica that is down only warns
    interval: 1m
    input_series:
      - {series: *up, values: 1x30}
      - {series: *on_duty, values: 1x30}
      - {series: *healthy, values: 1x30}
      - {series: *alerting, values: 1x30}
      - {series: 'up{job="healthmon", instance="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: HealthmonReplicaDown, eval_time: 14m, exp_alerts: []}
      - alertname: HealthmonReplicaDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: The healthmon replica b is down or unhealthy
              description: Another replica is on duty, so pages still go out.
              runbook: docs/runbooks.md#healthmonreplicadown
      - {alertname: HealthmonDown, eval_time: 30m, exp_alerts: []}

  - name: metrics that stand still page
    interval: 1m
    input_series:
      - {series: *healthy, values: 1x30}
      - {series: &polls 'healthmon_polls_total{job="healthmon", instance="a", source="ds"}', values: 0+4x4 20x25}
    alert_rule_test:
      - {alertname: HealthmonFrozen, eval_time: 21m, exp_alerts: []}
      - alertname: HealthmonFrozen
        eval_time: 22m
        exp_alerts: &frozen
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: healthmon has stopped polling
              description: It answers scrapes, but has not finished a poll of some source for 15 minutes.
              runbook: docs/runbooks.md#healthmonfrozen

  - name: metrics that stand still page even while the only source is down
    interval: 1m
    input_series:
      - {series: *healthy, values: 1x30}
      - {series: *alerting, values: 1x30}
      - {series: *polls, values: 20x30}
      - {series: *source_down, values: 1x30}
      - series: &updated 'healthmon_last_update_timestamp_seconds{job="healthmon", instance="a"}'
        values: 0+60x4 300x25
    alert_rule_test:
      - {alertname: HealthmonFrozen, eval_time: 21m, exp_alerts: []}
      - {alertname: HealthmonFrozen, eval_time: 22m, exp_alerts: *frozen}

  - name: a source that is already an incident does not page again
    interval: 1m
    input_series:
      - {series: *up, values: 1x30}
      - {series: *on_duty, values: 1x30}
      - {series: *healthy, values: 1x30}
      - {series: *polls, values: 20x30}
      - {series: *source_down, values: 1x30}
      - {series: *alerting, values: 1x30}
      - {series: *updated, values: 0+60x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: a page that reached nobody pages at once, and across a restart
    interval: 1m
    input_series:
      - {series: 'healthmon_undelivered_pages{instance="a"}', values: 0 0 0 1 1 stale 1 0x10}
    alert_rule_test:
      - {alertname: HealthmonPageUndelivered, eval_time: 2m, exp_alerts: []}
      - alertname: HealthmonPageUndelivered
        eval_time: 3m
        exp_alerts: &undelivered
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A healthmon page has reached nobody
              description: Every channel has failed to deliver it. Run `healthmon outbox` to read it.
              runbook: docs/runbooks.md#healthmonpageundelivered
      - {alertname: HealthmonPageUndelivered, eval_time: 5m, exp_alerts: *undelivered}
      - {alertname: HealthmonPageUndelivered, eval_time: 10m, exp_alerts: []}

  - name: a message pages once it has waited over ten minutes
    interval: 1m
    input_series:
      - {series: 'healthmon_outbox_age_seconds{instance="a", channel="chat"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: HealthmonChannelStuck, eval_time: 10m, exp_alerts: []}
      - alertname: HealthmonChannelStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, channel: chat}
            exp_annotations:
              summary: healthmon cannot deliver to chat
              description: A message has waited for more than 10 minutes.
              runbook: docs/runbooks.md#healthmonchannelstuck
