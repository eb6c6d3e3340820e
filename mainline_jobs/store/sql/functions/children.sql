-- Jobs that wait for other jobs. A row of `dependency` is an edge from a child to one parent. Its status is 'check'
-- until a worker of the child's queue has looked at the parent, and then 'wait' or 'met'. An edge that is `called`
-- belongs to a step.call, where the caller is the one that waits.
--
-- A parent that finishes does not update its edges. It leaves a note in changed_parent for each queue that has children
-- of it. That queue's workers handle notes and unchecked edges in bounded batches, the most urgent first. A sender
-- checks no parent itself, because its lock would hold up the parent's queue for as long as its transaction stayed
-- open.

-- The eight bytes by which was_done and erased_undone remember a removed job. They let `after` tell such a job from one
-- that was never sent, in little space.
CREATE FUNCTION dramatiq.mark_of(id uuid) RETURNS bytea
LANGUAGE sql IMMUTABLE AS $$
    SELECT substr(sha256(uuid_send(id)), 1, 8)
$$;

-- What has become of a message: 'done', 'running', 'unfinished', 'matched' if it was merged into the job `same_as`, or
-- 'unknown' if it was never sent or was discarded before it was done.
CREATE FUNCTION dramatiq.fate(id uuid) RETURNS TABLE (fate text, same_as uuid)
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        (
            SELECT CASE state WHEN 'done' THEN 'done' WHEN 'consumed' THEN 'running' ELSE 'unfinished' END
            FROM dramatiq.queue WHERE message_id = id
        ),
        (SELECT 'matched' FROM dramatiq.duplicate WHERE message_id = id),
        (
            SELECT 'done' FROM dramatiq.was_done
            WHERE id_prefix = left(id::text, 10) AND position(dramatiq.mark_of(id) IN marks) > 0 LIMIT 1
        ),
        'unknown'
    ), (SELECT job FROM dramatiq.duplicate WHERE message_id = id)
$$;

-- Leave a note of `what` has happened to these jobs for each queue in which they have waiting children. The recursion
-- visits one edge for each queue, so the cost does not grow with the number of children.
CREATE FUNCTION dramatiq.tell_children(ids uuid[], what text, only_queue text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    queues text[];
BEGIN
    -- The ORDER BY keeps a plan that was made for an empty table from reading the whole of another index.
    PERFORM FROM dramatiq.dependency WHERE parent = ANY (ids) AND (status = 'met')::integer = 0 ORDER BY parent LIMIT 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    WITH RECURSIVE first_edge (parent, queue_name, priority) AS (
        SELECT unnest(ids), '', NULL::integer
        UNION ALL
        SELECT next.* FROM first_edge AS last, LATERAL (
            SELECT parent, queue_name, priority FROM dramatiq.dependency
            WHERE parent = last.parent AND queue_name > last.queue_name AND (status = 'met')::integer = 0
            ORDER BY queue_name, priority LIMIT 1
        ) AS next
    ), noted AS (
        INSERT INTO dramatiq.changed_parent (queue_name, priority, change, parents)
        SELECT queue_name, priority, what, array_agg(parent) FROM first_edge
        WHERE priority IS NOT NULL AND queue_name = coalesce(only_queue, queue_name) GROUP BY queue_name, priority
        RETURNING queue_name
    )
    SELECT array_agg(queue_name) INTO queues FROM noted;
    PERFORM dramatiq.wake_all(queues);
END
$$;

-- Set the status of these locked edges from their parents' states, and unblock the children that have no parent left to
-- wait for.
CREATE FUNCTION dramatiq.resolve_edges(of_queue text, places tid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    done uuid[];
    running uuid[];
    matched uuid[];
    erased uuid[];
    redirected uuid[];
    unsure uuid[] := '{}';
    edge record;
    children uuid[];
    callers uuid[];
BEGIN
    SELECT array_agg(parent) FILTER (WHERE fate = 'done'), array_agg(parent) FILTER (WHERE fate = 'running'),
        array_agg(parent) FILTER (WHERE fate = 'matched'),
        array_agg(parent) FILTER (WHERE fate = 'unknown' AND (SELECT true FROM dramatiq.erasure_of(parent)))
    INTO done, running, matched, erased
    -- Without the array, a plan made for a small table would read a whole index to get the parents in order.
    FROM (SELECT DISTINCT unnest(ARRAY(SELECT parent FROM dramatiq.dependency WHERE ctid = ANY (places)))) AS one (parent),
        LATERAL (SELECT fate FROM dramatiq.fate(parent) OFFSET 0) AS known;

    -- A running parent's outcome may be committing now, and may have looked for edges before this one existed. If the
    -- parent cannot be locked, the edge stays at 'check' and is looked at again shortly.
    IF running IS NOT NULL THEN
        unsure := ARRAY(SELECT unnest(running) EXCEPT SELECT * FROM (
            SELECT message_id FROM dramatiq.queue WHERE message_id = ANY (running) AND state::text = 'consumed'
            FOR SHARE SKIP LOCKED
        ) AS still_running);
    END IF;

    WITH updated AS (
        UPDATE dramatiq.dependency
        SET noted_at = clock_timestamp() + interval '20 ms', status = CASE
            WHEN parent = ANY (done) THEN 'met'
            WHEN called AND (SELECT ending IS NOT NULL FROM dramatiq.ending_of(parent)) THEN 'met'
            WHEN parent = ANY (unsure) THEN 'check'
            ELSE 'wait'
        END
        WHERE ctid = ANY (places)
        RETURNING child, status, called
    )
    -- A caller with several waits wakes for the first of them.
    SELECT array_agg(child), array_agg(child) FILTER (WHERE called AND (
        SELECT true FROM dramatiq.step WHERE job = child AND ending IS NULL OFFSET 1 LIMIT 1
    ) OR called AND (SELECT hold = 'time' FROM dramatiq.queue WHERE message_id = child))
    INTO children, callers FROM (SELECT DISTINCT child, called FROM updated WHERE status = 'met') AS met;
    IF callers IS NOT NULL THEN
        PERFORM dramatiq.review_waiters(callers);
    END IF;

    -- If a parent was merged into another job, point the edge at that job, unless that job is the child or waits for
    -- it. Only one queue does this at a time, or two could each add half of a cycle. The note below makes a later call
    -- handle the edges that are left.
    IF matched IS NOT NULL AND pg_try_advisory_xact_lock(hashtext('dramatiq.matched'), 0) THEN
        redirected := matched;
    END IF;
    FOR edge IN
        SELECT child, parent, priority, (SELECT job FROM dramatiq.duplicate WHERE message_id = parent) AS same_as
        FROM dramatiq.dependency WHERE parent = ANY (redirected) AND queue_name = of_queue AND (status = 'met')::integer = 0
        LIMIT 500 FOR UPDATE SKIP LOCKED
    LOOP
        DELETE FROM dramatiq.dependency WHERE child = edge.child AND parent = edge.parent;
        children := children || edge.child;
        INSERT INTO dramatiq.dependency (child, parent, queue_name, priority, noted_at)
        SELECT edge.child, edge.same_as, of_queue, edge.priority, clock_timestamp()
        WHERE NOT EXISTS (
            WITH RECURSIVE ancestor (id) AS (
                SELECT edge.same_as UNION
                SELECT above.parent FROM ancestor, LATERAL (
                    SELECT parent FROM dramatiq.dependency WHERE child = ancestor.id AND coalesce(status <> 'met', false) OFFSET 0
                ) AS above
            )
            SELECT FROM ancestor WHERE id = edge.child
        )
        ON CONFLICT (child, parent) DO NOTHING;
    END LOOP;
    IF matched IS NOT NULL THEN
        PERFORM dramatiq.tell_children(matched, 'done', of_queue);
    END IF;
    IF erased IS NOT NULL THEN
        PERFORM dramatiq.tell_children(erased, 'discarded', of_queue);
    END IF;
    IF children IS NOT NULL AND dramatiq.unblock_jobs(children) THEN
        PERFORM dramatiq.wake(of_queue);
    END IF;
END
$$;

-- These parents will never be done. Their children are cancelled, and run without them if they are retried.
CREATE FUNCTION dramatiq.abandon_children(ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    children uuid[];
BEGIN
    WITH updated AS (
        UPDATE dramatiq.dependency SET status = 'met' WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM dramatiq.dependency WHERE parent = ANY (ids) AND (status = 'met')::integer = 0 AND NOT called
            LIMIT 1000 FOR UPDATE SKIP LOCKED
        ))
        RETURNING child
    )
    SELECT array_agg(child) INTO children FROM updated;
    IF children IS NOT NULL THEN
        PERFORM dramatiq.cancel(children);
    END IF;
    PERFORM dramatiq.tell_children(ids, 'discarded');
END
$$;

-- Return a batch of a queue's notes that are due. The index by time is tried first, because its scan can start after
-- the dead entries. The index by priority cannot, so it is used only when there is more than a batch.
CREATE FUNCTION dramatiq.due_notes(of_queue text, since timestamptz, until timestamptz) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    places tid[] := ARRAY(
        SELECT ctid FROM dramatiq.changed_parent
        WHERE queue_name COLLATE "C" = of_queue AND noted_at BETWEEN since AND until ORDER BY noted_at LIMIT 250
    );
BEGIN
    IF cardinality(places) < 250 THEN
        RETURN places;
    END IF;
    RETURN ARRAY(
        SELECT ctid FROM dramatiq.changed_parent WHERE queue_name = of_queue AND noted_at BETWEEN since AND until
        ORDER BY priority, noted_at LIMIT 250
    );
END
$$;

-- Lock and return a batch of a queue's unchecked edges, choosing the index as due_notes does.
CREATE FUNCTION dramatiq.due_edges(of_queue text, since timestamptz, until timestamptz) RETURNS tid[]
LANGUAGE plpgsql AS $$
DECLARE
    places tid[] := ARRAY(
        SELECT ctid FROM dramatiq.dependency
        WHERE status = 'check' AND queue_name COLLATE "C" = of_queue AND noted_at BETWEEN since AND until
        ORDER BY noted_at LIMIT 500 FOR UPDATE SKIP LOCKED
    );
BEGIN
    IF cardinality(places) < 500 THEN
        RETURN places;
    END IF;
    RETURN ARRAY(
        SELECT ctid FROM dramatiq.dependency
        WHERE status = 'check' AND queue_name = of_queue AND noted_at BETWEEN since AND until
        ORDER BY priority, noted_at LIMIT 500 FOR UPDATE SKIP LOCKED
    );
END
$$;

-- Handle a batch of the queue's notes and unchecked edges, and return whether there were any. Other features leave
-- notes here too: 'keyed' asks to fold a job's unique key, and 'waiter' asks to review a suspended job.
CREATE FUNCTION dramatiq.release_waiting_children(of_queue text, since timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    notes tid[];
    done uuid[];
    matched uuid[];
    discarded uuid[];
    failed uuid[];
    waiters uuid[];
    keyed uuid[];
    places tid[] := '{}';
    full_batch boolean;
BEGIN
    -- One worker at a time does this, or two could each meet one of a child's last two edges, and neither would unblock
    -- it.
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.children'), hashtext(of_queue)) THEN
        RETURN false;
    END IF;
    notes := dramatiq.due_notes(of_queue, since, moment);
    WITH note AS (
        DELETE FROM dramatiq.changed_parent WHERE ctid = ANY (ARRAY(
            SELECT place FROM (
                SELECT ctid AS place,
                    sum(cardinality(parents)) OVER (ORDER BY priority, noted_at ROWS UNBOUNDED PRECEDING)
                        - cardinality(parents) AS before
                FROM dramatiq.changed_parent WHERE ctid = ANY (notes)
            ) AS next WHERE before < 500
        ))
        RETURNING *
    )
    SELECT array_agg(parent ORDER BY priority, noted_at) FILTER (WHERE change = 'done'),
        array_agg(parent) FILTER (WHERE change = 'matched'), array_agg(parent) FILTER (WHERE change = 'discarded'),
        array_agg(parent) FILTER (WHERE change = 'failed'), array_agg(parent) FILTER (WHERE change = 'waiter'),
        array_agg(parent) FILTER (WHERE change = 'keyed')
    INTO done, matched, discarded, failed, waiters, keyed FROM note, unnest(parents) AS parent;

    IF keyed IS NOT NULL THEN
        PERFORM dramatiq.fold_noted(of_queue, keyed);
    END IF;
    IF matched IS NOT NULL THEN
        PERFORM dramatiq.tell_children(matched, 'done');
    END IF;
    IF discarded IS NOT NULL THEN
        PERFORM dramatiq.abandon_children(discarded);
    END IF;
    IF done IS NOT NULL THEN
        places := ARRAY(
            SELECT place FROM unnest(done) AS id, LATERAL (
                SELECT ctid AS place FROM dramatiq.dependency
                WHERE parent = id AND queue_name = of_queue AND (status = 'met')::integer = 0
                ORDER BY priority LIMIT 500 FOR UPDATE SKIP LOCKED
            ) AS edge
            LIMIT 500
        );
    END IF;
    full_batch := cardinality(places) = 500;
    places := places || dramatiq.due_edges(of_queue, since, moment);
    IF failed IS NOT NULL THEN
        places := places || ARRAY(
            SELECT ctid FROM dramatiq.dependency
            WHERE parent = ANY (failed) AND queue_name = of_queue AND called AND (status = 'met')::integer = 0 FOR UPDATE SKIP LOCKED
        );
    END IF;
    IF cardinality(places) > 0 THEN
        PERFORM dramatiq.resolve_edges(of_queue, places);
    END IF;
    IF waiters IS NOT NULL THEN
        PERFORM dramatiq.review_waiters(waiters);
    END IF;
    -- Edges may be left over, beyond a full batch or under another transaction's lock, so leave a new note for their
    -- parents. A parent that has been sent again needs none, since it leaves its own when it finishes.
    IF done IS NOT NULL THEN
        done := ARRAY(
            SELECT DISTINCT id FROM unnest(done) AS id WHERE (
                SELECT (SELECT fate IN ('done', 'matched') FROM dramatiq.fate(id)) FROM dramatiq.dependency
                WHERE parent = id AND queue_name = of_queue AND (status = 'met')::integer = 0 ORDER BY priority LIMIT 1
            )
        );
    END IF;
    IF cardinality(done) > 0 AND full_batch THEN
        PERFORM dramatiq.tell_children(done, 'done', of_queue);
    ELSIF cardinality(done) > 0 THEN
        INSERT INTO dramatiq.changed_parent
        VALUES (of_queue, 2147483647, 'done', done, clock_timestamp() + interval '100 ms');
    END IF;
    RETURN cardinality(notes) + cardinality(places) > 0;
END
$$;
