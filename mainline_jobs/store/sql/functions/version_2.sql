-- What version 2's processes need while they run beside this release's. steps_version_2.sql has their steps.

-- Version 2's routines need this index, and today's cannot work with it, so it goes in the transaction that
-- replaces them.
DROP INDEX IF EXISTS dramatiq.queue_unique_key;

CREATE PROCEDURE dramatiq.send_one(
    id uuid, queue text, kind text, priority integer, message json, doubt float8, notify boolean
)
LANGUAGE plpgsql AS $$
BEGIN
    CALL dramatiq.enqueue_plain(ARRAY[id], queue, kind, ARRAY[priority], message::text, doubt, notify);
END
$$;

CREATE FUNCTION dramatiq.send_plain(
    ids uuid[], queues text, kinds text, priorities integer[], messages text, doubt float8, notify boolean DEFAULT NULL
) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    CALL dramatiq.enqueue_plain(ids, queues, kinds, priorities, messages, doubt, notify);
END
$$;

-- It gives `notify` only for a send that is outside a caller's transaction.
CREATE FUNCTION dramatiq.send_jobs(jobs json, doubt float8, notify boolean) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM dramatiq.enqueue(jobs, doubt, notify, alone => notify IS NOT NULL);
END
$$;

-- These two store nothing if a job meets a lock, and answer with a row that has no id.
CREATE FUNCTION dramatiq.send_shared(jobs json, doubt float8) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    RETURN QUERY SELECT * FROM dramatiq.enqueue(jobs, doubt, true, alone => true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN NEXT;
END
$$;

CREATE FUNCTION dramatiq.send_plain_shared(
    ids uuid[], queues text, kinds text, priorities integer[], messages text, doubt float8
) RETURNS TABLE (id uuid, message text)
LANGUAGE plpgsql SET lock_timeout = '10ms' AS $$
BEGIN
    CALL dramatiq.enqueue_plain(ids, queues, kinds, priorities, messages, doubt, true);
EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
    RETURN NEXT;
END
$$;
