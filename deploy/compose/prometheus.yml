global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alert_rules/healthmon.yml
  - alert_rules/incidents.yml  # take this out if healthmon's own channels page

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: healthmon
    # Or a target label called `team` or `source` would displace healthmon's own.
    honor_labels: true
    static_configs:
      - targets: ["healthmon:9750"]

  # DolphinScheduler's own exporter, for what its database does not hold, such as its connection pool.
  - job_name: dolphinscheduler
    metrics_path: /actuator/prometheus
    file_sd_configs:
      - files: [targets/dolphinscheduler.yml]
