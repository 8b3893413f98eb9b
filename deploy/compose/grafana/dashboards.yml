apiVersion: 1
providers:
  - name: healthmon
    type: file
    folder: healthmon
    folderUid: healthmon
    options: {path: /etc/grafana/dashboards/healthmon}
