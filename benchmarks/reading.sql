-- A million jobs over the last 50 minutes, of 20 kinds and 100,000 tenants in nine queues.
-- Of each hundred, those below %(done)s are done, then up to %(ready)s ready, then up to %(dead)s dead, and the
-- rest scheduled or retrying.
ALTER TABLE dramatiq.queue SET (autovacuum_enabled = off);
ALTER TABLE dramatiq.attempt SET (autovacuum_enabled = off);
INSERT INTO dramatiq.declared_queue SELECT 'q' || n, 10, NULL, '1 s' FROM generate_series(0, 8) AS n;
INSERT INTO dramatiq.route SELECT 'kind_' || n, 'q' || greatest(n - 11, 0), 0 FROM generate_series(0, 19) AS n;
INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, metrics_address, routes, heartbeat_at)
SELECT name, name, 'host', 1, 10, '127.0.0.1:1', (SELECT jsonb_object_agg(kind, queue_name) FROM dramatiq.route),
    now() + interval '1 day'
FROM dramatiq.declared_queue;
-- The workers were there all along, so no wait can be put down to their absence without reading the attempts.
UPDATE dramatiq.circumstance SET noted_at = noted_at - interval '2 h', happened_at = happened_at - interval '2 h';

INSERT INTO dramatiq.queue (
    message_id, queue_name, kind, state, hold, attempt, error_type, worker, sent_at, run_at, started_at, mtime, message,
    tenant
)
SELECT id, queue, kind, state::dramatiq.state,
    CASE WHEN held THEN 'time' END::dramatiq.hold,
    CASE WHEN held AND mod(n, 3) = 0 THEN 2 ELSE 1 END,
    CASE WHEN state = 'rejected' OR held AND mod(n, 3) = 0 THEN 'Error' || mod(abs(hashtext(id::text)), 5) END,
    CASE WHEN state <> 'queued' THEN queue END,
    moment - interval '2 s',
    moment + CASE WHEN held THEN interval '1 day' ELSE interval '-2 s' END,
    CASE WHEN state <> 'queued' THEN moment - random() * interval '1.2 s' END,
    moment,
    json_build_object(
        'queue_name', queue, 'actor_name', kind, 'args', json_build_array(n, 'some text'), 'kwargs', '{}'::json,
        'options', '{}'::json, 'message_id', id, 'message_timestamp', 1700000000000
    ),
    't' || mod(n / 7, 100000)
FROM (
    SELECT n, gen_random_uuid() AS id, now() - (1000000 - n) * interval '3 ms' AS moment,
        'kind_' || mod(n / 100, 20) AS kind, 'q' || greatest(mod(n / 100, 20) - 11, 0) AS queue,
        mod(n, 100) >= %(dead)s AS held,
        CASE
            WHEN mod(n, 100) < %(done)s THEN 'done'
            WHEN mod(n, 100) >= %(ready)s AND mod(n, 100) < %(dead)s THEN 'rejected'
            ELSE 'queued'
        END AS state
    FROM generate_series(1, 1000000) AS n
) AS job;

INSERT INTO dramatiq.attempt
SELECT message_id, 1, 1, queue_name, kind, queue_name, sent_at, coalesce(started_at, sent_at), mtime,
    CASE state WHEN 'rejected' THEN 'dead' ELSE 'retry' END, error_type,
    'it went wrong', repeat(E'  File "app.py", line 1, in job\n', 15)
FROM dramatiq.queue WHERE state = 'rejected' OR attempt = 2;

SELECT dramatiq.summarise_until(date_trunc('second', now()));
ANALYZE;
