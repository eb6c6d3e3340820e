"""The Grafana dashboard."""

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_CHOSEN = 'queue=~"$queue"'


def dashboard(prefix: str, description: str) -> dict[str, object]:
    def rate(series: str, by: str, only: str = "") -> str:
        return f"sum by ({by}) (rate({prefix}_{series}{{{_CHOSEN}{only}}}[$__rate_interval]))"

    def p95(histogram: str, by: str) -> str:
        return f"histogram_quantile(0.95, {rate(f'{histogram}_seconds_bucket', f'{by}, le')})"

    def recorded(name: str) -> str:
        return f"queue:{prefix}_{name}{{{_CHOSEN}}}"

    def depth(states: str) -> str:
        return f'queue:{prefix}_depth{{{_CHOSEN}, state=~"{states}"}}'

    attempts = rate("job_count_total", "queue")
    errors = rate("job_count_total", "queue", ', status="error"')
    active, budget, stuck = (
        f"sum by (queue) ({prefix}_{gauge}{{{_CHOSEN}}})"
        for gauge in ("job_active", "queue_budget", "job_stuck")
    )
    # Each is a title, a unit, and queries by their legends.
    panels = [
        (
            "Oldest ready job",
            "s",
            {"{{queue}}": recorded("oldest_age_seconds"), "{{queue}} max_wait": recorded("max_wait_seconds")},
        ),
        ("Running, by kind", "short", {"{{queue}}: {{kind}}": f"queue_kind:{prefix}_running{{{_CHOSEN}}}"}),
        ("Wait, p95", "s", {"{{queue}}": p95("job_wait", "queue")}),
        ("Threads in use", "percentunit", {"{{queue}}": f"{active} / {budget}"}),
        ("Ready jobs", "short", {"{{queue}}": depth("ready")}),
        ("Jobs not yet ready", "short", {"{{queue}} {{state}}": depth("scheduled|blocked|retrying")}),
        ("Attempts", "ops", {"{{queue}}": attempts}),
        ("Duration, p95", "s", {"{{kind}}": p95("job_duration", "kind")}),
        ("Errors", "percentunit", {"{{queue}}": f"({errors} or {attempts} * 0) / {attempts}"}),
        ("Dead jobs", "short", {"{{queue}}": depth("dead")}),
        ("Live workers", "short", {"{{queue}}": recorded("workers")}),
        ("Stuck threads", "short", {"{{queue}}": stuck}),
    ]
    queue = {
        "name": "queue",
        "label": "Queue",
        "type": "query",
        "datasource": _SOURCE,
        "query": f"label_values(queue:{prefix}_workers, queue)",
        "refresh": 2,  # Whenever the time range changes.
        "multi": True,
        "includeAll": True,
        "allValue": ".+",
        "current": {"text": "All", "value": "$__all"},
    }
    source = {"name": "datasource", "label": "Prometheus", "type": "datasource", "query": "prometheus"}
    return {
        "uid": f"mainline-jobs-{prefix}"[:40],
        "title": "Mainline Jobs",
        "description": description,
        "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "30s",
        "graphTooltip": 1,  # One crosshair across the panels, to match a wait with its cause.
        "templating": {"list": [source, queue]},
        "panels": [_panel(number, *panel) for number, panel in enumerate(panels)],
    }


def _panel(number: int, title: str, unit: str, queries: dict[str, str]) -> dict[str, object]:
    dashed = {"id": "custom.lineStyle", "value": {"fill": "dash", "dash": [10, 10]}}
    return {
        "id": number + 1,
        "type": "timeseries",
        "title": title,
        "datasource": _SOURCE,
        "gridPos": {"x": number % 2 * 12, "y": number // 2 * 8, "w": 12, "h": 8},
        "fieldConfig": {
            "defaults": {"unit": unit, "min": 0},
            "overrides": [{"matcher": {"id": "byRegexp", "options": ".* max_wait"}, "properties": [dashed]}],
        },
        "targets": [
            {"refId": chr(ord("A") + place), "expr": query, "legendFormat": legend}
            for place, (legend, query) in enumerate(queries.items())
        ],
    }
