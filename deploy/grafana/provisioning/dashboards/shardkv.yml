apiVersion: 1
providers:
  - name: shardkv
    type: file
    options:
      path: /etc/grafana/dashboards
