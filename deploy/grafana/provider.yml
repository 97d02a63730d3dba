apiVersion: 1
providers:
  - name: embserve
    type: file
    options: {path: /etc/grafana/dashboards}
