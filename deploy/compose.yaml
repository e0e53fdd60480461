name: shardkv

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 65535

x-shardkv: &shardkv
  <<: *confined
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  stop_grace_period: 10m # for the final save

# The ha profile: see docs/failover.md.
x-ha-environment: &ha-environment
  SHARDKV_PASSWORD: &password ${SHARDKV_PASSWORD:?put SHARDKV_PASSWORD=a-long-random-string in deploy/.env}
  SHARDKV_LOOKUP_PASSWORD: ${SHARDKV_LOOKUP_PASSWORD:-}
  SHARDKV_MASTER: ${SHARDKV_SUBNET:-172.29.79}.11 # only at the first start
  SHARDKV_BIND: 0.0.0.0

x-configure: &configure ./ha/configure.sh:/configure.sh:ro

x-server: &server
  <<: *shardkv
  profiles: [ha]
  entrypoint: [sh, /configure.sh, server, /data/shardkv.conf]
  command: [shardkv, /data/shardkv.conf, --dir, /data]

x-sentinel: &sentinel
  <<: *confined
  profiles: [ha]
  image: redis:8.8
  user: redis
  depends_on: [server-1, server-2, server-3]
  entrypoint: [sh, /configure.sh, sentinel, /data/sentinel.conf]
  command: [redis-server, /data/sentinel.conf, --sentinel]

services:
  shardkv:
    <<: *shardkv
    command: [--requirepass, *password]
    ports:
      - "127.0.0.1:${SHARDKV_PORT:-6379}:6379"
    volumes:
      - data:/data

  server-1:
    <<: *server
    environment:
      <<: *ha-environment
      SHARDKV_ADDRESS: ${SHARDKV_SUBNET:-172.29.79}.11
    networks:
      ha:
        ipv4_address: ${SHARDKV_SUBNET:-172.29.79}.11
    volumes:
      - *configure
      - server-1:/data

  server-2:
    <<: *server
    environment:
      <<: *ha-environment
      SHARDKV_ADDRESS: ${SHARDKV_SUBNET:-172.29.79}.12
    networks:
      ha:
        ipv4_address: ${SHARDKV_SUBNET:-172.29.79}.12
    volumes:
      - *configure
      - server-2:/data

  server-3:
    <<: *server
    environment:
      <<: *ha-environment
      SHARDKV_ADDRESS: ${SHARDKV_SUBNET:-172.29.79}.13
    networks:
      ha:
        ipv4_address: ${SHARDKV_SUBNET:-172.29.79}.13
    volumes:
      - *configure
      - server-3:/data

  sentinel-1:
    <<: *sentinel
    environment:
      <<: *ha-environment
      SHARDKV_ADDRESS: ${SHARDKV_SUBNET:-172.29.79}.21
    networks:
      ha:
        ipv4_address: ${SHARDKV_SUBNET:-172.29.79}.21
    volumes:
      - *configure
      - sentinel-1:/data

  sentinel-2:
    <<: *sentinel
    environment:
      <<: *ha-environment
      SHARDKV_ADDRESS: ${SHARDKV_SUBNET:-172.29.79}.22
    networks:
      ha:
        ipv4_address: ${SHARDKV_SUBNET:-172.29.79}.22
    volumes:
      - *configure
      - sentinel-2:/data

  sentinel-3:
    <<: *sentinel
    environment:
      <<: *ha-environment
      SHARDKV_ADDRESS: ${SHARDKV_SUBNET:-172.29.79}.23
    networks:
      ha:
        ipv4_address: ${SHARDKV_SUBNET:-172.29.79}.23
    volumes:
      - *configure
      - sentinel-3:/data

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

networks:
  # The addresses are fixed: a stopped container's name does not resolve, which stalls Sentinel.
  ha:
    ipam:
      config:
        - subnet: ${SHARDKV_SUBNET:-172.29.79}.0/24
          ip_range: ${SHARDKV_SUBNET:-172.29.79}.128/25

volumes:
  data:
  server-1:
  server-2:
  server-3:
  sentinel-1:
  sentinel-2:
  sentinel-3:
  prometheus:
  grafana:
