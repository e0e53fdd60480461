# Scrapes a server that was started with `--metrics-port 9121` on the host named shardkv.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: shardkv
    static_configs:
      - targets: ["shardkv:9121"]
