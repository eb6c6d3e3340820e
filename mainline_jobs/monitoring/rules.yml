# @mark
groups:
  # One group, so that each alert sees what was recorded in the same evaluation.
  - name: mainline-jobs
    rules:
      # The registry.
@registry

      # Every worker of a queue reports its depth and age, and so does every dashboard: max, never sum.
      - record: queue:@{prefix}_depth
        expr: max by (queue, state) (@{prefix}_queue_depth)
      - record: queue:@{prefix}_oldest_age_seconds
        expr: max by (queue) (@{prefix}_queue_oldest_age_seconds)
      - record: queue_kind:@{prefix}_running
        expr: max by (queue, kind) (@{prefix}_queue_running)
      # As the database counts them or, while the dashboard cannot say, as Prometheus does.
      - record: queue:@{prefix}_workers
        expr: >-
          max by (queue) (@{prefix}_queue_workers)
          or count by (queue) (@{prefix}_job_stuck)
          or queue:@{prefix}_declared * 0
      # A counter first appears with its first jobs already counted, which increase() alone would miss.
      - record: queue_kind:@{prefix}_attempts:increase5m
        expr: >-
          sum by (queue, kind, status) (
            (@{prefix}_job_count_total unless last_over_time(@{prefix}_job_count_total[1h] offset 5m))
            or increase(@{prefix}_job_count_total[5m])
          )

      - alert: MainlineWaitTargetMissed
        expr: queue:@{prefix}_oldest_age_seconds > on (queue) queue:@{prefix}_max_wait_seconds
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} is missing its max_wait: a job has waited {{ humanizeDuration $value }}."
          description: >-
            {{ with printf "sort_desc(queue_kind:@{prefix}_running{queue=%q} > 0)" $labels.queue | query -}}
            Its threads are held by
            {{- range $n, $held := . }}{{ if $n }},{{ end }} {{ $held.Labels.kind }} ({{ $held.Value }}){{ end }}.
            {{- else }}No job is known to hold its threads.{{ end }}
            Run `mainline-jobs why {{ $labels.queue }}`.

      # Without the database, workers can be neither counted nor discovered, and starting one would not help.
      - alert: MainlineNoWorker
        expr: >-
          queue:@{prefix}_workers == 0 and on (queue) queue:@{prefix}_declared
          unless on () max(@{prefix}_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} has no live worker."
          description: Start one with `mainline-jobs worker {{ $labels.queue }}`.

      - alert: MainlineErrors
        expr: >-
          sum by (queue, kind) (queue_kind:@{prefix}_attempts:increase5m{status="error"})
          / sum by (queue, kind) (queue_kind:@{prefix}_attempts:increase5m) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} failed in {{ humanizePercentage $value }} of its attempts over 5 minutes."
          description: The dashboard's failures page groups them by error.

      - alert: MainlineDeadJobs
        expr: max by (queue) (queue:@{prefix}_depth{state="dead"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.queue }} has dead jobs: {{ printf "%.0f" $value }}.'
          description: >-
            Run `mainline-jobs list --queue {{ $labels.queue }} --state dead`, then retry or discard them.

      - alert: MainlineStuckThreads
        expr: sum by (queue, instance) (@{prefix}_job_stuck) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has threads held by jobs that cannot be interrupted: {{ $value }}."
          description: Restart the worker at {{ $labels.instance }} to free them.

      - alert: MainlineDashboardDown
        expr: absent(up{job="mainline-dashboard"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the dashboard.
          description: New workers go undiscovered, and a queue without workers has no depth. Start `mainline-jobs web`.

      - alert: MainlineDatabaseDown
        expr: max(@{prefix}_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The dashboard cannot read the database.
          description: Run `mainline-jobs doctor`.

      - alert: MainlineWorkerNotScraped
        expr: max by (instance) (up{job="mainline-workers"}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape the worker at {{ $labels.instance }}.
          description: Its errors and stuck threads go unseen. Give it a --metrics-host that Prometheus can reach.
