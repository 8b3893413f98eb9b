# Copy .env.example to .env, fill it in, and run `docker compose up --detach`. See docs/deployment.md.
name: healthmon

services:
  healthmon:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    restart: unless-stopped
    env_file: [{path: .env, required: false}]
    environment:
      SCHEDULER_URL: ${SCHEDULER_URL:?set it in .env}
      HEALTHMON_TOKEN: ${HEALTHMON_TOKEN:?set it in .env}
      TZ: ${TZ:-UTC}
      GRAFANA_PASSWORD: ""  # it is in .env only for Grafana
    volumes:
      - ./healthmon.yaml:/etc/healthmon/healthmon.yaml:ro
      - healthmon:/var/lib/healthmon
    ports: ["127.0.0.1:9750:9750"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=100d
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./targets:/etc/prometheus/targets:ro
      - ../../alert_rules:/etc/prometheus/alert_rules:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    extra_hosts: ["host.docker.internal:host-gateway"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    secrets: [pager_url]
    volumes:
      - ../../alert_rules/alertmanager.example.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env}
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/healthmon.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/healthmon.yml:ro
      - ../../dashboards:/etc/grafana/dashboards/healthmon:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

secrets:
  pager_url: {environment: PAGER_URL}

# A secret cannot be marked as required, so this refuses a stack whose pages would go nowhere.
x-pager-url: ${PAGER_URL:?set it in .env}

volumes:
  healthmon:
  prometheus:
  alertmanager:
  grafana:
