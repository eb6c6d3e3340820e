-- Held jobs become ready here. A queue's workers do it as part of each claim, in bounded batches. Each
-- function returns the seconds until it should be called again, or NULL if only an event can give it work.

CREATE FUNCTION dramatiq.hold_for(run_at timestamptz, concurrency_key text) RETURNS dramatiq.hold
LANGUAGE sql AS $$
    SELECT CASE
        WHEN run_at > clock_timestamp() THEN 'time'::dramatiq.hold
        WHEN concurrency_key IS NOT NULL THEN 'key'::dramatiq.hold
    END
$$;

CREATE FUNCTION dramatiq.wake(queue_name text) RETURNS void
LANGUAGE sql AS $$
    SELECT pg_notify('dramatiq.' || queue_name || '.enqueue', '')
$$;

CREATE FUNCTION dramatiq.release_due(of_queue text) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    due timestamptz;
BEGIN
    FOR pass IN 1..2 LOOP
        SELECT run_at INTO due FROM dramatiq.queue
        WHERE hold = 'time' AND queue_name = of_queue ORDER BY run_at LIMIT 1;
        EXIT WHEN pass = 2 OR due IS NULL OR due > moment;
        UPDATE dramatiq.queue SET hold = dramatiq.hold_for(run_at, concurrency_key)
        WHERE message_id = ANY (ARRAY(
            SELECT message_id FROM dramatiq.queue
            WHERE hold = 'time' AND queue_name = of_queue AND run_at <= moment
            ORDER BY run_at LIMIT 1000
            FOR NO KEY UPDATE SKIP LOCKED
        ));
    END LOOP;
    RETURN date_part('epoch', due) - date_part('epoch', clock_timestamp());
END
$$;

-- Called in the transaction that finishes these jobs.
CREATE FUNCTION dramatiq.recheck_children(parents uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM dramatiq.dependency WHERE parent = ANY (parents)) THEN
        PERFORM dramatiq.wake(queue_name) FROM dramatiq.dependency
        WHERE parent = ANY (parents) AND status IS DISTINCT FROM 'met' GROUP BY queue_name;
        UPDATE dramatiq.dependency SET status = 'check'
        WHERE parent = ANY (parents) AND status IS DISTINCT FROM 'met';
    END IF;
END
$$;

-- Edges are checked here, after their sender has committed, because a sender that locked the parent would
-- hold up the parent's queue for as long as its own transaction stayed open.
CREATE FUNCTION dramatiq.release_children(of_queue text) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    edge record;
    parent_state dramatiq.state;
    same_as uuid;
    children uuid[] := '{}';
    moment timestamptz;
    seen integer := 0;
    again float8;
BEGIN
    -- One at a time, or two workers could each meet one of a child's last two edges and neither free it.
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.children'), hashtext(of_queue)) THEN
        RETURN 0.02;
    END IF;
    FOR edge IN
        SELECT * FROM dramatiq.dependency WHERE status = 'check' AND queue_name = of_queue
        LIMIT 250 FOR UPDATE SKIP LOCKED
    LOOP
        seen := seen + 1;
        SELECT state INTO parent_state FROM dramatiq.queue WHERE message_id = edge.parent;
        IF parent_state = 'consumed' THEN
            -- Its outcome may be committing now, having looked for edges before this one was there.
            SELECT state INTO parent_state FROM dramatiq.queue WHERE message_id = edge.parent
            FOR SHARE SKIP LOCKED;
            IF NOT FOUND THEN
                again := 0.02;
                CONTINUE;
            END IF;
        ELSIF parent_state IS NULL THEN
            SELECT job INTO same_as FROM dramatiq.duplicate WHERE message_id = edge.parent;
            IF FOUND THEN
                DELETE FROM dramatiq.dependency WHERE child = edge.child AND parent = edge.parent;
                INSERT INTO dramatiq.dependency VALUES (edge.child, same_as, of_queue, 'check', true)
                ON CONFLICT (child, parent) DO UPDATE SET status = 'check';
                again := 0;
                CONTINUE;
            END IF;
        END IF;
        IF coalesce(parent_state = 'done', edge.maybe_pruned) THEN
            children := children || edge.child;
        END IF;
        UPDATE dramatiq.dependency
        SET status = CASE WHEN coalesce(parent_state = 'done', edge.maybe_pruned) THEN 'met' ELSE 'wait' END
        WHERE child = edge.child AND parent = edge.parent;
    END LOOP;

    -- Siblings are freed a microsecond apart, so that they start in the order in which they were sent.
    children := ARRAY(SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (children) ORDER BY run_at DESC);
    moment := clock_timestamp();
    UPDATE dramatiq.queue AS job
    SET hold = dramatiq.hold_for(run_at, concurrency_key),
        scheduled_at = coalesce(scheduled_at, run_at),
        run_at = greatest(run_at, moment - array_position(children, message_id) * interval '1 microsecond'),
        mtime = clock_timestamp()
    WHERE message_id = ANY (children) AND hold::text = 'parents'
        AND (SELECT true FROM dramatiq.dependency WHERE child = job.message_id AND status <> 'met' LIMIT 1) IS NULL;
    IF FOUND THEN
        PERFORM dramatiq.wake(of_queue);
        again := 0;
    END IF;
    RETURN CASE WHEN seen = 250 THEN 0 WHEN seen = 0 THEN 0.02 ELSE again END;
END
$$;

-- Of the jobs that share a concurrency key, at most one is ever ready or running. The rest are held.
CREATE FUNCTION dramatiq.release_keys(of_queue text) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    change record;
    next_queue text;
    seen integer := 0;
    again float8;
BEGIN
    FOR change IN
        SELECT kind, key, count(*) AS notes FROM (
            SELECT kind, key FROM dramatiq.changed_key WHERE queue_name = of_queue
            LIMIT 250 FOR UPDATE SKIP LOCKED
        ) AS batch GROUP BY kind, key
    LOOP
        seen := seen + change.notes;
        IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.keys'), hashtext(change.kind)) THEN
            again := 0.005;
            CONTINUE;
        END IF;
        -- All of the key's notes, not just this batch's, or a backlog of them would keep other keys waiting.
        DELETE FROM dramatiq.changed_key WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dramatiq.changed_key WHERE kind = change.kind AND key = change.key
            FOR UPDATE SKIP LOCKED
        ));
        CONTINUE WHEN EXISTS (
            SELECT FROM dramatiq.queue
            WHERE kind = change.kind AND concurrency_key = change.key AND hold IS NULL
                AND state IN ('queued', 'consumed')
        );
        UPDATE dramatiq.queue SET hold = NULL
        WHERE message_id = (
            SELECT message_id FROM dramatiq.queue
            WHERE kind = change.kind AND concurrency_key = change.key AND hold = 'key'
                AND state IN ('queued', 'consumed')
            ORDER BY priority, run_at LIMIT 1
            FOR NO KEY UPDATE
        )
        RETURNING queue_name INTO next_queue;
        IF FOUND THEN
            PERFORM dramatiq.wake(next_queue);
        END IF;
    END LOOP;
    RETURN CASE WHEN seen = 250 THEN 0 ELSE again END;
END
$$;

-- A trigger, so that no way of finishing, delaying or removing a job can keep its key.
CREATE FUNCTION dramatiq.note_changed_key() RETURNS trigger
LANGUAGE plpgsql AS $$
DECLARE
    had_turn boolean := OLD.hold IS NULL AND OLD.state IN ('queued', 'consumed');
    has_turn boolean := TG_OP = 'UPDATE' AND NEW.hold IS NULL AND NEW.state IN ('queued', 'consumed');
BEGIN
    IF NEW.hold = 'key' OR (had_turn AND NOT has_turn) THEN
        INSERT INTO dramatiq.changed_key VALUES (OLD.queue_name, OLD.kind, OLD.concurrency_key);
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER note_changed_key AFTER UPDATE OR DELETE ON dramatiq.queue
FOR EACH ROW WHEN (OLD.concurrency_key IS NOT NULL) EXECUTE FUNCTION dramatiq.note_changed_key();

CREATE FUNCTION dramatiq.release(of_queue text) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    again float8 := dramatiq.release_due(of_queue);
BEGIN
    IF EXISTS (SELECT FROM dramatiq.dependency WHERE status = 'check' AND queue_name = of_queue) THEN
        again := least(again, dramatiq.release_children(of_queue));
    END IF;
    IF EXISTS (SELECT FROM dramatiq.changed_key WHERE queue_name = of_queue) THEN
        again := least(again, dramatiq.release_keys(of_queue));
    END IF;
    RETURN again;
END
$$;
