-- Summaries for as long as each width is kept, up to %(days)s days, each with as many tenants and waits as it can have.
INSERT INTO dramatiq.declared_queue SELECT 'q' || n, 10, NULL, '5 s' FROM generate_series(1, %(queues)s) AS n;
INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, routes, heartbeat_at)
SELECT name, name, 'host', 1, 10, (SELECT jsonb_object_agg('kind_' || n, name) FROM generate_series(1, %(kinds)s) AS n),
    now() + interval '1 day'
FROM dramatiq.declared_queue;
UPDATE dramatiq.circumstance SET noted_at = noted_at - interval '40 days', happened_at = happened_at - interval '40 days';
INSERT INTO dramatiq.summarised VALUES ('-infinity', date_trunc('second', now()), '{}');

INSERT INTO dramatiq.summary
SELECT width, starts_at, name, 'kind_' || kind, width * 10.0 / %(kinds)s, 0, width * 10.0 / %(kinds)s, 100, 99, 1, 100, 7, 0.5,
    (SELECT jsonb_object_agg('customer-' || 100000 + n, ARRAY[width * 0.123, 10]) FROM generate_series(1, 8) AS n)
FROM dramatiq.summary_widths(),
    generate_series(
        extract(epoch FROM now() - least(kept, %(days)s * interval '24 h'))::bigint / width * width,
        extract(epoch FROM now())::bigint - width, width
    ) AS starts_at,
    dramatiq.declared_queue, generate_series(1, %(kinds)s) AS kind
WHERE width >= %(narrowest)s;

INSERT INTO dramatiq.long_wait
SELECT width, n, starts_at, starts_at - seconds, seconds, seconds, queue_name, kind, 'customer-' || 100000 + mod(starts_at / width * 7 + n, 500)
FROM dramatiq.summary, LATERAL (
    SELECT n, 6 + mod(abs(hashtext(concat(starts_at, queue_name, kind, n))), 7200) FROM generate_series(1, 7) AS n
) AS wait (n, seconds);
