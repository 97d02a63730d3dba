# MODELS=/path/to/repository docker compose -f deploy/compose.yaml up --build
#
# The server has HTTP at :8000 and gRPC at :8001, Prometheus is at :9090, and Grafana is at :3000.
# All four ports are published on loopback alone.
name: embserve

services:
  embserve:
    build: ..
    image: embserve
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes: ["${MODELS:-../models}:/models:ro"]
    environment:
      EMBSERVE_WATCH: "true"
      # A variable with no value is passed on only if it is set.
      EMBSERVE_ADMIN_TOKEN:
      EMBSERVE_API_KEY:
      # This applies only without a key, and the ports above are published on loopback alone.
      EMBSERVE_ALLOW_ANONYMOUS: "true"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Accepted requests get 25 seconds to finish.
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    entrypoint: [sh, /etc/prometheus/start.sh]
    command: [--storage.tsdb.path=/prometheus]
    environment:
      EMBSERVE_API_KEY:
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/embserve.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/embserve.json:ro
    environment:
      # Anyone who reaches it may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/embserve.json
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  prometheus:
