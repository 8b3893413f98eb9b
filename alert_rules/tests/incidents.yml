# promtool test rules alert_rules/tests/*.yml
rule_files: [../incidents.yml]
evaluation_interval: 30s
tests:
  - name: fires at once, and resolves a minute after the recovery
    interval: 1m
    input_series:
      - series: &failed healthmon_incident_open{instance="a", incident="i1", team="trade", kind="failed", source="ds", project="shop", workflow="ods"}
        values: _ _ 1 1 1 stale
      - &on_duty {series: 'healthmon_on_duty{instance="a"}', values: 1x30}
      - &healthy {series: 'healthmon_healthy{instance="a"}', values: 1x30}
    alert_rule_test:
      - {alertname: HealthmonIncident, eval_time: 1m30s, exp_alerts: []}
      - alertname: HealthmonIncident
        eval_time: 2m
        exp_alerts: &firing
          - exp_labels: &labels {severity: critical, incident: i1, team: trade, source: ds}
            exp_annotations:
              summary: "failed: shop/ods on ds"
              description: Run `healthmon explain i1` for the cause and what it holds up.
              runbook: docs/runbooks.md#healthmonincident
      - {alertname: HealthmonIncident, eval_time: 5m30s, exp_alerts: *firing}
      - {alertname: HealthmonIncident, eval_time: 6m, exp_alerts: []}

  - name: stays the same alert when its kind changes
    interval: 1m
    input_series:
      - series: healthmon_incident_open{instance="a", incident="i1", team="trade", kind="deadline", source="ds", project="shop", workflow="ods"}
        values: 1 1 stale
      - {series: *failed, values: _ _ 1x5}
      - *on_duty
      - *healthy
    alert_rule_test:
      - {alertname: HealthmonIncident, eval_time: 2m, exp_alerts: *firing}

  - name: outlives a long outage of healthmon, and resolves if it was repaired meanwhile
    interval: 1m
    input_series:
      - {series: *failed, values: 1 1 stale}
      - {series: 'healthmon_on_duty{instance="a"}', values: 1 1 stale _x57 1x5}
      - {series: 'healthmon_healthy{instance="a"}', values: 1 1 stale _x57 1x5}
    alert_rule_test:
      - {alertname: HealthmonIncident, eval_time: 59m, exp_alerts: *firing}
      - {alertname: HealthmonIncident, eval_time: 61m, exp_alerts: []}

  - name: stays the same alert through a takeover by a replica that is slow to load it
    interval: 30s
    input_series:
      - {series: *failed, values: 1 1 stale}
      - series: healthmon_incident_open{instance="b", incident="i1", team="trade", kind="failed", source="ds", project="shop", workflow="ods"}
        values: _x8 1x5
      - {series: 'healthmon_on_duty{instance="a"}', values: 1 1 stale}
      - {series: 'healthmon_healthy{instance="a"}', values: 1 1 stale}
      - {series: 'healthmon_on_duty{instance="b"}', values: 0x5 1x9}
      - {series: 'healthmon_healthy{instance="b"}', values: 1x15}
    alert_rule_test:
      - {alertname: HealthmonIncident, eval_time: 2m30s, exp_alerts: *firing}
      - {alertname: HealthmonIncident, eval_time: 3m30s, exp_alerts: *firing}
      - {alertname: HealthmonIncident, eval_time: 4m, exp_alerts: *firing}

  - name: is not resolved by a replica that cannot use its store
    interval: 1m
    input_series:
      - {series: *failed, values: 1 1 stale}
      - *on_duty
      - {series: 'healthmon_healthy{instance="a"}', values: 1 1 0x20}
    alert_rule_test:
      - {alertname: HealthmonIncident, eval_time: 15m, exp_alerts: *firing}

  - name: does not come back after its recovery when healthmon goes down
    interval: 1m
    input_series:
      - {series: *failed, values: 1 1 stale}
      - {series: 'healthmon_on_duty{instance="a"}', values: 1x3 stale}
      - {series: 'healthmon_healthy{instance="a"}', values: 1x3 stale}
    alert_rule_test:
      - {alertname: HealthmonIncident, eval_time: 5m, exp_alerts: []}

  - name: names only the source when no workflow is the cause
    interval: 1m
    input_series:
      - {series: 'healthmon_incident_open{incident="i1", team="trade", kind="source_down", source="ds"}', values: 1 1}
    alert_rule_test:
      - alertname: HealthmonIncident
        eval_time: 1m
        exp_alerts:
          - exp_labels: *labels
            exp_annotations:
              summary: "source_down on ds"
              description: Run `healthmon explain i1` for the cause and what it holds up.
              runbook: docs/runbooks.md#healthmonincident
