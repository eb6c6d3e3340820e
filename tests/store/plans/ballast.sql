-- What a busy database holds, none of which the scenarios have any need to read. Jobs of every sort are mixed
-- on each page, and the queue `other` has a worker that has fallen behind with all of its notes.
--
-- No table here is temporary, since a session's first one makes every session drop its plans.
CREATE UNLOGGED TABLE many AS SELECT n, md5(n::text)::uuid AS id, md5((n + 1)::text)::uuid AS next, repeat(md5(n::text), 3) AS name
FROM generate_series(1, 8000) AS n;

INSERT INTO dramatiq.worker (id, queue_name, host, pid, budget, routes, declaration)
SELECT 'other', 'other', 'other', 1, 1, '{}', min(digest) FROM dramatiq.declaration;

INSERT INTO dramatiq.queue (
    message_id, queue_name, kind, state, hold, cancelled, claim, worker, tenant, unique_key, concurrency_key,
    run_at, mtime, message
)
SELECT md5((n + 8000 * copy)::text)::uuid, queue, kind, state::dramatiq.state, hold::dramatiq.hold, sort = 'cancelled',
    CASE state WHEN 'consumed' THEN n END, CASE state WHEN 'consumed' THEN 'other' END,
    CASE WHEN sort IN ('running', 'elsewhere') THEN 'tenant ' || n WHEN sort = 'tenant''s' THEN 'one' END,
    CASE WHEN sort = 'scheduled' THEN name END,
    CASE WHEN sort = 'parked' THEN 'busy' WHEN sort IN ('running', 'elsewhere') THEN name END,
    now() + CASE sort WHEN 'scheduled' THEN interval '1 day' ELSE interval '-1 day' END + n * interval '1 ms',
    now() - interval '1 day' + n * interval '1 ms', '{}'
FROM many, generate_series(0, 3) AS copy, LATERAL (
    SELECT * FROM (
        VALUES
            (0, 'done', 'work', 'plain', 'done', NULL),
            (1, 'done', 'work', 'plain', 'done', NULL),
            (2, 'dead', 'work', 'plain', 'rejected', NULL),
            (3, 'cancelled', 'work', 'plain', 'rejected', NULL),
            (4, 'scheduled', 'work', 'plain', 'queued', 'time'),
            (5, 'blocked', 'work', 'plain', 'queued', 'parents'),
            (6, 'parked', 'work', 'plain', 'queued', 'key'),
            (7, 'of an unknown kind', 'work', 'unknown', 'queued', NULL),
            (8, 'running', 'other', 'plain', 'consumed', NULL),
            (9, 'elsewhere', 'other', 'plain', 'queued', NULL),
            (10, 'ready', 'deep', 'plain', 'queued', NULL),
            (11, 'tenant''s', 'deep', 'plain', 'queued', NULL),
            (12, 'ready', 'in_order', 'plain', 'queued', NULL)
    ) AS sorts (number, sort, queue, kind, state, hold)
    WHERE number = (n * 4 + copy) % 13
) AS sort;

INSERT INTO dramatiq.attempt (message_id, claim, attempt, queue_name, kind, ended_at, ending, error)
SELECT id, n, 1, 'work', 'plain', now(), 'retry', name FROM many;
INSERT INTO dramatiq.dependency (child, parent, queue_name, maybe_pruned, status, called)
SELECT md5(name)::uuid, md5(name || copy)::uuid, (ARRAY['work', 'work', 'other'])[copy], false,
    (ARRAY['met', 'wait', 'check'])[copy], n % 2 = 0
FROM many, generate_series(1, 3) AS copy WHERE n <= 5000;
INSERT INTO dramatiq.duplicate (message_id, job, sent_at)
SELECT md5(name || -copy)::uuid, id, now() - interval '1 day' FROM many, generate_series(1, 2) AS copy;
INSERT INTO dramatiq.was_done (id_prefix, marks) SELECT left(name, 10), name::bytea FROM many;
INSERT INTO dramatiq.changed_key (queue_name, kind, key)
SELECT 'other', 'plain', name FROM many;
INSERT INTO dramatiq.changed_parent (queue_name, priority, change, parents)
SELECT 'other', 0, 'done', ARRAY[id, next, id, next] FROM many;
INSERT INTO dramatiq.postponed (queue_name, jobs) SELECT 'other', to_json(name) FROM many;
INSERT INTO dramatiq.rate_start (kind, number, started_at, expires_at)
SELECT name, 1, now(), now() + interval '1 day' FROM many;
INSERT INTO dramatiq.limit_state SELECT name, 1, '{}', '{}' FROM many;
INSERT INTO dramatiq.paused (scope, name, until)
SELECT 'tenant', name, CASE WHEN n % 2 = 0 THEN now() + interval '1 day' END FROM many;
INSERT INTO dramatiq.tenant_limit SELECT 'limited', name, 1 FROM many;
INSERT INTO dramatiq.ended_wait (queue_name, kind, ready_at, ended_at, late) SELECT 'work', name, now(), now(), 0 FROM many;
INSERT INTO dramatiq.summary SELECT 1800, date_part('epoch', now()) - n, 'work', name, 0, 0, 0, 0, 0, 0, 0, 0 FROM many;
INSERT INTO dramatiq.long_wait
SELECT 1800, NULL, date_part('epoch', now()) - n, copy, 2, 2, 'work', name, name FROM many, generate_series(1, 2) AS copy;
INSERT INTO dramatiq.audit_job SELECT id, copy, now() FROM many, generate_series(1, 2) AS copy;

INSERT INTO dramatiq.step (job, sort, name, occurrence, claim, started_at, ending)
SELECT id, (ARRAY['run', 'wait_for_event'])[n % 2 + 1], name, 0, 1, now(), (ARRAY['done', NULL])[n % 2 + 1] FROM many;
INSERT INTO dramatiq.step_failure (job, name, occurrence, claim, number, error_type, error, traceback)
SELECT id, 'step', 0, 1, 1, 'Error', name, '' FROM many;
INSERT INTO dramatiq.signal (job, id, name, payload) SELECT id, id, 'approval', to_json(name) FROM many;
INSERT INTO dramatiq.event (name, payload, announced) SELECT 'set ' || name, 'null', true FROM many;
INSERT INTO dramatiq.called (job, name, occurrence, position, child, kind) SELECT id, 'children', 0, 1, md5(name)::uuid, name FROM many;
INSERT INTO dramatiq.progress (job, claim, number, done, note) SELECT id, 1, 1, 1, name FROM many;

-- Half are due, in each of the two sorts of lane. They are copies of the two that the app has just stored.
INSERT INTO dramatiq.stored_schedule (name, kind, queue_name, message, spec, overlap, next_tick)
SELECT many.name || model.name, kind, queue_name, message, spec, overlap,
    next_tick - CASE WHEN n % 2 = 0 THEN interval '1 hour' ELSE '0' END
FROM many, dramatiq.stored_schedule AS model WHERE n <= 2000;

DROP TABLE many;
