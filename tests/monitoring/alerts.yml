# For `promtool test rules`, against the rules of two queues: media, with a max_wait of 5 s, and release.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a healthy system raises nothing, and a queue with two workers is counted once
    interval: 1m
    input_series:
      - {series: 'up{job="mainline-dashboard"}', values: 1x20}
      - {series: 'up{job="mainline-workers", instance="a"}', values: 1x20}
      - {series: river_database_up, values: 1x20}
      - {series: 'river_queue_workers{queue="media"}', values: 2x20}
      - {series: 'river_queue_workers{queue="release"}', values: 1x20}
      - {series: 'river_queue_workers{queue="removed"}', values: 0x20}
      - {series: 'river_queue_depth{queue="media", state="ready", instance="a"}', values: 7x20}
      - {series: 'river_queue_depth{queue="media", state="ready", instance="b"}', values: 7x20}
      - {series: 'river_queue_depth{queue="media", state="dead", instance="a"}', values: 0x20}
      - {series: 'river_queue_oldest_age_seconds{queue="media", instance="a"}', values: 4x20}
      - {series: 'river_queue_oldest_age_seconds{queue="media", instance="b"}', values: 4x20}
      - {series: 'river_queue_oldest_age_seconds{queue="release", instance="c"}', values: 900x20}
      - {series: 'river_job_stuck{queue="media", instance="a"}', values: 0x20}
      - {series: 'river_job_count_total{queue="media", kind="resize", status="ok"}', values: 100+100x20}
      - {series: 'river_job_count_total{queue="media", kind="resize", status="error"}', values: 1+1x20}
    promql_expr_test:
      - {expr: 'last_over_time(ALERTS[20m])', eval_time: 20m, exp_samples: []}
      - expr: 'sum(queue:river_depth{state="ready"})'
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 7}]

  - name: a missed wait target names the kinds that hold the threads
    interval: 1m
    input_series:
      - {series: 'river_queue_oldest_age_seconds{queue="media"}', values: 0+60x9}
      - {series: 'river_queue_running{queue="media", kind="transcode"}', values: 9x4 0x4}
      - {series: 'river_queue_running{queue="media", kind="resize"}', values: 1x4 0x4}
      - {series: 'river_queue_running{queue="media", kind="idle"}', values: 0x9}
      - {series: 'river_queue_running{queue="release", kind="submit"}', values: 1x9}
    alert_rule_test:
      - {alertname: MainlineWaitTargetMissed, eval_time: 1m, exp_alerts: []}
      - alertname: MainlineWaitTargetMissed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {queue: media, severity: warning}
            exp_annotations:
              summary: "media is missing its max_wait: a job has waited 2m 0s."
              description: Its threads are held by transcode (9), resize (1). Run `mainline-jobs why media`.
      - alertname: MainlineWaitTargetMissed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {queue: media, severity: warning}
            exp_annotations:
              summary: "media is missing its max_wait: a job has waited 6m 0s."
              description: No job is known to hold its threads. Run `mainline-jobs why media`.

  - name: a queue has no worker if it lost its last or never had one
    interval: 1m
    input_series:
      - {series: 'river_queue_workers{queue="media"}', values: 1x2 0x5}
    alert_rule_test:
      - alertname: MainlineNoWorker
        eval_time: 2m
        exp_alerts:
          - &release
            exp_labels: {queue: release, severity: critical}
            exp_annotations:
              summary: release has no live worker.
              description: Start one with `mainline-jobs worker release`.
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="MainlineNoWorker", alertstate="firing"})'
        eval_time: 4m
        exp_samples: [{labels: "{}", value: 2}]

  - name: while the dashboard is down, workers that are scraped still count
    interval: 1m
    input_series:
      - {series: 'up{job="mainline-dashboard"}', values: 0x5}
      - {series: 'river_job_stuck{queue="media", instance="a"}', values: 0x5}
    alert_rule_test:
      - {alertname: MainlineNoWorker, eval_time: 2m, exp_alerts: [*release]}
      - alertname: MainlineDashboardDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape the dashboard.
              description: >-
                New workers go undiscovered, and a queue without workers has no depth. Start `mainline-jobs web`.

  - name: a burst of errors counts although its series is new, and then passes
    interval: 1m
    input_series:
      - {series: 'river_job_count_total{queue="media", kind="resize", status="ok"}', values: 50x20}
      - {series: 'river_job_count_total{queue="media", kind="resize", status="error"}', values: _x10 8x10}
    alert_rule_test:
      - {alertname: MainlineErrors, eval_time: 9m, exp_alerts: []}
      - alertname: MainlineErrors
        eval_time: 13m
        exp_alerts:
          - exp_labels: {queue: media, kind: resize, severity: warning}
            exp_annotations:
              summary: resize failed in 100% of its attempts over 5 minutes.
              description: The dashboard's failures page groups them by error.
      - {alertname: MainlineErrors, eval_time: 17m, exp_alerts: []}

  - name: dead jobs, stuck threads, a lost database and an unreachable worker each alert once
    interval: 1m
    input_series:
      - {series: 'river_queue_depth{queue="media", state="dead", instance="a"}', values: 3x5}
      - {series: 'river_queue_depth{queue="media", state="dead", instance="b"}', values: 3x5}
      - {series: 'river_job_stuck{queue="media", instance="a"}', values: 2x5}
      - {series: 'river_job_stuck{queue="media", instance="b"}', values: 0x5}
      - {series: river_database_up, values: 0x5}
      - {series: 'up{job="mainline-workers", instance="c"}', values: 0x5}
    alert_rule_test:
      - alertname: MainlineDeadJobs
        eval_time: 3m
        exp_alerts:
          - exp_labels: {queue: media, severity: warning}
            exp_annotations:
              summary: "media has dead jobs: 3."
              description: Run `mainline-jobs list --queue media --state dead`, then retry or discard them.
      - alertname: MainlineStuckThreads
        eval_time: 3m
        exp_alerts:
          - exp_labels: {queue: media, instance: a, severity: warning}
            exp_annotations:
              summary: "media has threads held by jobs that cannot be interrupted: 2."
              description: Restart the worker at a to free them.
    promql_expr_test:
      - expr: 'count(ALERTS{alertname=~"MainlineDatabaseDown|MainlineWorkerNotScraped", alertstate="firing"})'
        eval_time: 3m
        exp_samples: [{labels: "{}", value: 2}]
