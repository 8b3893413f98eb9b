store: sqlite:////var/lib/healthmon/healthmon.db
listen: 0.0.0.0:9750
token: ${HEALTHMON_TOKEN}

sources:
  - name: scheduler
    url: ${SCHEDULER_URL}
    # timezone: Asia/Shanghai  # if the database cannot prove the zone of its times

core:
  - {tag: core}
  # - {project: trade}

# In this stack Prometheus and Alertmanager do the paging. Before you give healthmon a paging channel of its own,
# take incidents.yml out of prometheus.yml, or everyone is paged twice.
