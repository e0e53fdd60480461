name: shardkv

services:
  shardkv:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - --requirepass
      - ${SHARDKV_PASSWORD:?put SHARDKV_PASSWORD=a-long-random-string in deploy/.env}
    ports:
      - "127.0.0.1:${SHARDKV_PORT:-6379}:6379"
    volumes:
      - data:/data
    stop_grace_period: 10m # for the final save
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 65535

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    depends_on: [prometheus]
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardkv.json
    ports:
      - "127.0.0.1:3000:3000"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  data:
  prometheus:
  grafana:
