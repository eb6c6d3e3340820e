# @mark
groups:
  # The rules are in one group, so that each alert sees what was recorded in the same evaluation.
  # The comment above each rule is also its description in the docs.
  - name: mainline-jobs
    rules:
@registry

      # Jobs by `queue` and `state`. Every worker and dashboard reports the same count, so this is their maximum.
      - record: queue:@{prefix}_depth
        expr: max by (queue, state) (@{prefix}_queue_depth)
      # How long the oldest ready job has waited, by `queue`.
      - record: queue:@{prefix}_oldest_age_seconds
        expr: max by (queue) (@{prefix}_queue_oldest_age_seconds)
      # Jobs running, by `queue` and `kind`.
      - record: queue_kind:@{prefix}_running
        expr: max by (queue, kind) (@{prefix}_queue_running)
      # Live workers, by `queue`. While the dashboard cannot count them, these are the ones that Prometheus scrapes.
      - record: queue:@{prefix}_workers
        expr: >-
          max by (queue) (@{prefix}_queue_workers)
          or count by (queue) (@{prefix}_job_stuck)
          or queue:@{prefix}_declared * 0
      # Attempts in the last 5 minutes, by `queue`, `kind` and `status`. It includes the jobs that a counter had
      # already counted when it first appeared, which `increase()` alone would miss.
      - record: queue_kind:@{prefix}_attempts:increase5m
        expr: >-
          sum by (queue, kind, status) (
            (@{prefix}_job_count_total unless last_over_time(@{prefix}_job_count_total[1h] offset 5m))
            or increase(@{prefix}_job_count_total[5m])
          )

      # A queue's oldest ready job is older than its `max_wait`. The text names the kinds that hold its threads.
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

      # A queue in the registry has no live worker. It is silent while the database is down, when workers
      # cannot be counted and starting one would not help.
      - alert: MainlineNoWorker
        expr: >-
          queue:@{prefix}_workers == 0 and on (queue) queue:@{prefix}_declared
          unless on () max(@{prefix}_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} has no live worker."
          description: Start one with `mainline-jobs worker {{ $labels.queue }}`.

      # Over 10% of a kind's attempts in 5 minutes failed.
      - alert: MainlineErrors
        expr: >-
          sum by (queue, kind) (queue_kind:@{prefix}_attempts:increase5m{status="error"})
          / sum by (queue, kind) (queue_kind:@{prefix}_attempts:increase5m) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} failed in {{ humanizePercentage $value }} of its attempts over 5 minutes."
          description: The dashboard's failures page groups them by error.

      # A queue has dead jobs. It fires until they are retried or discarded.
      - alert: MainlineDeadJobs
        expr: max by (queue) (queue:@{prefix}_depth{state="dead"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.queue }} has dead jobs: {{ printf "%.0f" $value }}.'
          description: >-
            Run `mainline-jobs list --queue {{ $labels.queue }} --state dead`, then retry or discard them.

      # A job is past its time limit and cannot be interrupted.
      - alert: MainlineStuckThreads
        expr: sum by (queue, instance) (@{prefix}_job_stuck) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has threads held by jobs that cannot be interrupted: {{ $value }}."
          description: Restart the worker at {{ $labels.instance }} to free them.

      # Prometheus cannot scrape the dashboard.
      - alert: MainlineDashboardDown
        expr: absent(up{job="mainline-dashboard"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the dashboard.
          description: New workers go undiscovered, and a queue without workers has no depth. Start `mainline-jobs web`.

      # The dashboard cannot read the database within half of the scrape's timeout, or 5 seconds if that is less.
      - alert: MainlineDatabaseDown
        expr: max(@{prefix}_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The dashboard cannot read the database.
          description: Run `mainline-jobs doctor`.

      # Prometheus cannot reach a live worker.
      - alert: MainlineWorkerNotScraped
        expr: max by (instance) (up{job="mainline-workers"}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape the worker at {{ $labels.instance }}.
          description: Its errors and stuck threads go unseen. Give it a --metrics-host that Prometheus can reach.
