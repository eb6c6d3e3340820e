-- Claiming. The advisory locks here end with their transaction, so they work through a pooler.

-- One kind's ready jobs in one queue, from a position onwards, and how many of them may be claimed.
CREATE TYPE dramatiq.lane AS (kind text, priority integer, run_at timestamptz, room integer, rate integer);

-- How many of the next `wanted` starts a rate limit allows now, and the seconds until it allows another.
CREATE FUNCTION dramatiq.rate_room(
    of_kind text, rate integer, period float8, wanted integer, OUT room integer, OUT again float8
)
LANGUAGE plpgsql AS $$
DECLARE
    since timestamptz := clock_timestamp() - make_interval(secs => period);
    latest bigint;
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('dramatiq.rate'), hashtext(of_kind)) THEN
        SELECT 0, 0.01 INTO room, again;
        RETURN;
    END IF;
    -- Start number n is allowed once start number n - rate has left the window.
    latest := coalesce((SELECT max(number) FROM dramatiq.rate_start WHERE kind = of_kind), 0);
    SELECT least(wanted, rate) - count(*), date_part('epoch', min(started_at) - since) INTO room, again
    FROM dramatiq.rate_start
    WHERE kind = of_kind AND number > latest - rate AND number <= latest - rate + wanted AND started_at > since;
END
$$;

CREATE FUNCTION dramatiq.rate_use(of_kind text, rate integer, starts integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    latest bigint := coalesce((SELECT max(number) FROM dramatiq.rate_start WHERE kind = of_kind), 0);
BEGIN
    INSERT INTO dramatiq.rate_start
    SELECT of_kind, latest + n, clock_timestamp() FROM generate_series(1, starts) AS n;
    DELETE FROM dramatiq.rate_start WHERE kind = of_kind AND number <= latest + starts - rate;
END
$$;

-- Lock the next jobs across the lanes, in order of priority and run time: `free` of any sort, then up to
-- `ahead` more while they are under no limit. A suspect has been caught in two crashes.
CREATE FUNCTION dramatiq.pick(
    of_queue text, lanes dramatiq.lane[], free integer, ahead integer, suspect_ok boolean,
    OUT places tid[], OUT again float8
)
LANGUAGE plpgsql AS $$
DECLARE
    wanted integer := free + ahead;
    shares dramatiq.lane[] := lanes;
    expected integer := 0;
    lane dramatiq.lane;
    kinds text[];
    plain boolean[];
    suspect boolean[];
    taken integer;
BEGIN
    -- Share the claim among the kinds first, so as not to lock jobs that another worker could take.
    IF cardinality(lanes) > 1 THEN
        SELECT array_agg((kind, priority, run_at, share, rate)::dramatiq.lane), sum(share) INTO shares, expected
        FROM (
            SELECT kind, priority, run_at, rate, count(*)::integer AS share
            FROM (
                SELECT l.* FROM unnest(lanes) AS l, LATERAL (
                    SELECT priority, run_at FROM dramatiq.queue
                    WHERE state = 'queued' AND hold IS NULL AND queue_name = of_queue AND kind = l.kind
                        AND (priority, run_at) >= (l.priority, l.run_at) AND (crashes < 2 OR suspect_ok)
                    ORDER BY priority, run_at LIMIT l.room
                ) AS job
                ORDER BY job.priority, job.run_at LIMIT wanted
            ) AS head
            GROUP BY kind, priority, run_at, rate
        ) AS counted;
    END IF;

    FOR pass IN 1..2 LOOP
        -- MATERIALIZED: inlined, the planner may run this more than once and claim past the limit.
        WITH locked AS MATERIALIZED (
            SELECT job.*, l.kind, l.rate FROM unnest(shares) AS l, LATERAL (
                SELECT ctid AS place, priority, run_at, crashes,
                    NOT never_ahead AND unique_key IS NULL AND concurrency_key IS NULL
                        AND pg_column_size(message) < 1500 AS small_and_free
                FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND queue_name = of_queue AND kind = l.kind
                    AND (priority, run_at) >= (l.priority, l.run_at) AND (crashes < 2 OR suspect_ok)
                ORDER BY priority, run_at LIMIT l.room
                FOR UPDATE SKIP LOCKED
            ) AS job
            ORDER BY job.priority, job.run_at LIMIT wanted
        )
        SELECT array_agg(place), array_agg(kind), array_agg(small_and_free AND rate IS NULL), array_agg(crashes >= 2)
        INTO places, kinds, plain, suspect FROM locked;
        -- Short: someone has locked part of a kind's share, so let the other kinds make it up.
        EXIT WHEN coalesce(cardinality(places), 0) >= coalesce(expected, 0);
        shares := lanes;
    END LOOP;

    IF places IS NULL THEN
        again := 0.05;
        RETURN;
    END IF;
    taken := least(
        cardinality(places),
        array_position(plain, false, free + 1) - 1,
        (array_positions(suspect, true))[2] - 1
    );
    IF taken < least(free, cardinality(places)) THEN
        again := 0;
    END IF;
    places := places[:taken];
    FOREACH lane IN ARRAY lanes LOOP
        IF lane.rate IS NOT NULL THEN
            PERFORM dramatiq.rate_use(lane.kind, lane.rate, cardinality(array_positions(kinds[:taken], lane.kind)));
            again := least(again, 0.005);
        END IF;
    END LOOP;
END
$$;

-- A group's one round trip: write its outcomes, release held jobs, and claim for its free threads.
-- `lanes` gives each kind's position and rate limit. The last row has no id, and a report as its message.
--
-- The settings last for the call only. They keep cached plans on their indexes, whatever size the table had
-- when they were made.
CREATE FUNCTION dramatiq.exchange(
    me text, my_epoch integer, of_queue text,
    done_ids uuid[], done_claims bigint[], started_ago bigint[], ended_ago bigint[], outcomes json,
    lanes json, free integer, extra integer, fleet_limit integer, suspect_ok boolean
) RETURNS TABLE (
    id text, kind text, priority integer, run_at float8, scheduled_at float8, ready_at float8,
    attempt integer, suspect boolean, message text
)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '5s'
AS $$
#variable_conflict use_column
DECLARE
    member boolean;
    dropped uuid[] := '{}';
    again float8;
    asked record;
    allowed record;
    head dramatiq.lane;
    heads dramatiq.lane[] := '{}';
    positions jsonb := '{}';
    scan_began timestamptz;
    scan_seconds float8;
    picked record;
    for_free_threads tid[];
    token bigint;
    moment timestamptz;
BEGIN
    -- Holds off this group's rescue or rejoin until the claim has committed and they can see it.
    PERFORM FROM dramatiq.worker AS w WHERE w.id = me AND w.epoch = my_epoch FOR KEY SHARE;
    member := FOUND;

    IF cardinality(done_ids) > 0 THEN
        dropped := dramatiq.finish(done_ids, done_claims, started_ago, ended_ago);
    END IF;
    IF outcomes IS NOT NULL THEN
        dropped := dropped || dramatiq.settle_all(outcomes);
    END IF;
    again := dramatiq.release(of_queue);

    IF fleet_limit IS NOT NULL AND free > 0 THEN
        PERFORM pg_advisory_xact_lock(hashtext('dramatiq.fleet'), hashtext(of_queue));
        SELECT greatest(least(free, fleet_limit - count(*)), 0) INTO free
        FROM dramatiq.queue WHERE state = 'consumed' AND queue_name = of_queue;
    END IF;

    IF member AND free + extra > 0 THEN
        scan_began := clock_timestamp();
        FOR asked IN
            SELECT l.kind, l.rate, l.period, job.priority, job.run_at
            FROM json_to_recordset(lanes) AS l (kind text, priority integer, run_at float8, rate integer, period float8),
            LATERAL (
                SELECT priority, run_at FROM dramatiq.queue
                WHERE state = 'queued' AND hold IS NULL AND queue_name = of_queue AND kind = l.kind
                    AND (priority, run_at) >= (l.priority, to_timestamp(l.run_at)) AND (crashes < 2 OR suspect_ok)
                ORDER BY priority, run_at LIMIT 1
            ) AS job
            WHERE NOT EXISTS (
                SELECT FROM dramatiq.paused WHERE (scope, name) IN (('queue', of_queue), ('kind', l.kind))
            )
        LOOP
            head := (asked.kind, asked.priority, asked.run_at, free + extra, asked.rate);
            positions := positions || jsonb_build_object(
                head.kind, jsonb_build_array(head.priority, date_part('epoch', head.run_at))
            );
            IF head.rate IS NOT NULL THEN
                allowed := dramatiq.rate_room(head.kind, head.rate, asked.period, head.room);
                head.room := allowed.room;
                again := least(again, allowed.again);
            END IF;
            IF head.room > 0 THEN
                heads := heads || head;
            END IF;
        END LOOP;
        scan_seconds := date_part('epoch', clock_timestamp() - scan_began);
    END IF;

    moment := clock_timestamp();
    IF cardinality(heads) > 0 THEN
        picked := dramatiq.pick(of_queue, heads, free, extra, suspect_ok);
        again := least(again, picked.again);
        for_free_threads := picked.places[:free];
        token := pg_current_xact_id()::text::bigint;
        RETURN QUERY
        UPDATE dramatiq.queue
        SET state = 'consumed', claim = token, worker = me, started_at = moment, mtime = moment,
            unique_key = NULL, ahead = extra > 0 AND ctid <> ALL (for_free_threads)
        WHERE ctid = ANY (picked.places)
        RETURNING message_id::text, kind, priority, date_part('epoch', run_at),
            date_part('epoch', coalesce(scheduled_at, run_at)), date_part('epoch', greatest(run_at, sent_at)),
            attempt, crashes >= 2, message::text;
    END IF;

    message := json_build_object(
        'member', member, 'claim', token, 'now', date_part('epoch', clock_timestamp()), 'dropped', dropped,
        'again', again, 'heads', positions, 'scan_seconds', scan_seconds
    );
    RETURN NEXT;
END
$$;
