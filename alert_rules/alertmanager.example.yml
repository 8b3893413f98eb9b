# An Alertmanager config for these rules, or for healthmon's `alertmanager` channel. `url_file` needs version 0.26.
route:
  receiver: pager
  # healthmon has already gathered each cause into one incident, so there is nothing to wait for.
  group_by: [alertname, incident, team]
  group_wait: 0s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    - matchers: [severity="warning"]
      receiver: nobody
    # Give a team its own receiver like this:
    # - matchers: [team="trade"]
    #   receiver: trade-pager

receivers:
  - name: pager
    webhook_configs:
      - url_file: /run/secrets/pager_url
        send_resolved: true
  # Warnings show in Alertmanager's own pages. Add a chat or e-mail config here to be told of them.
  - name: nobody
