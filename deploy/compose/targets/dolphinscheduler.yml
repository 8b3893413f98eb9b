# List DolphinScheduler's servers here. Prometheus notices changes by itself.
#
# - targets: ["master-1:5679", "worker-1:1235", "alert-1:50053"]
# - targets: ["api-1:12345"]
#   labels: {__metrics_path__: /dolphinscheduler/actuator/prometheus}
