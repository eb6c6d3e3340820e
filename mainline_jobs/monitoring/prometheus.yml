# @mark
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  # The dashboard reads every queue from the database, so a queue stays visible when its workers are down.
  - job_name: mainline-dashboard
    scheme: @scheme
    metrics_path: @metrics_path
    basic_auth: @login
    static_configs:
      - targets: [@address]
    # Run without the app, it does not know the broker's metric prefix.
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: river_(queue_.*|database_up)
        target_label: __name__
        replacement: @{prefix}_$1

  # The live workers, as the dashboard lists them. While it is down, Prometheus keeps the last list.
  - job_name: mainline-workers
    http_sd_configs:
      - url: @discovery_url
        refresh_interval: 15s
        basic_auth: @login
