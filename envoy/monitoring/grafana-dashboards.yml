apiVersion: 1
providers:
  - name: weir
    options:
      path: /etc/grafana/dashboards
