-- What yesterday's jobs left in the scenarios' way: dead entries in each index that a worker reads from its start,
-- spread over many of the table's pages. A plain index scan marks them for the next to skip, unless an open
-- transaction can still see their rows. A bitmap scan never does.
CREATE UNLOGGED TABLE gone AS
SELECT n, gen_random_uuid() AS id, now() - interval '1 day' + n * interval '1 ms' AS at, repeat('padding', 20) AS padding,
    (ARRAY['work', 'limited'])[n / 5 % 2 + 1] AS queue
FROM generate_series(1, 5000) AS n ORDER BY id;

INSERT INTO dramatiq.queue (message_id, queue_name, kind, state, hold, cancelled, claim, tenant, run_at, mtime, message)
SELECT id, queue, CASE queue WHEN 'work' THEN 'plain' ELSE 'rated' END,
    CASE WHEN n % 5 < 2 THEN 'consumed' ELSE 'queued' END::dramatiq.state, CASE n % 5 WHEN 2 THEN 'time'::dramatiq.hold END,
    n % 5 = 0, CASE WHEN n % 5 < 2 THEN n END, CASE WHEN queue = 'limited' OR n % 5 = 3 THEN 'one' END,
    -- Some were woken before their time.
    CASE WHEN n % 15 = 2 THEN now() + interval '1 hour' ELSE at END, at, to_json(padding)
FROM gone;
UPDATE dramatiq.queue SET state = 'done', hold = NULL, claim = NULL, cancelled = false FROM gone WHERE message_id = id;

INSERT INTO dramatiq.dependency (child, parent, queue_name, noted_at) SELECT id, id, queue, at FROM gone WHERE n <= 3000;
UPDATE dramatiq.dependency SET status = 'met' FROM gone WHERE child = id;
INSERT INTO dramatiq.changed_key (queue_name, kind, key, due) SELECT queue, 'gone', padding, at FROM gone WHERE n <= 2000;
DELETE FROM dramatiq.changed_key WHERE kind = 'gone';
INSERT INTO dramatiq.changed_parent SELECT queue, 0, padding, '{}', at FROM gone WHERE n <= 2000;
DELETE FROM dramatiq.changed_parent WHERE parents = '{}';
INSERT INTO dramatiq.postponed (queue_name, jobs, due) SELECT queue, to_json(padding), at FROM gone WHERE n <= 2000;
DELETE FROM dramatiq.postponed WHERE queue_name <> 'other';
INSERT INTO dramatiq.rate_start (kind, number, started_at, expires_at) SELECT padding || padding, n, at, at FROM gone;
DELETE FROM dramatiq.rate_start WHERE starts_with(kind, 'padding');

DROP TABLE gone;
