-- How `migrate` replaces what sql/functions defines. These two procedures exist only inside its transaction.
--
-- A call that began before that transaction commits goes on in the old definition, and calls other routines by name. So
-- no routine or type is dropped here. It is marked as retired, and renamed only if it clashes with a new one. sweep.sql
-- drops it later.

CREATE PROCEDURE dramatiq.migrate_retire(sort text, object text, new_name text)
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('COMMENT ON %s %s IS %L', sort, object, 'Retired by mainline-jobs migrate');
    IF new_name IS NOT NULL THEN
        EXECUTE format('ALTER %s %s RENAME TO %I', sort, object, new_name);
    END IF;
END
$$;

-- `wanted` has a row of sort, name and statement for each definition. `digests` has their digests.
CREATE PROCEDURE dramatiq.migrate_replace(digests jsonb, wanted text[])
LANGUAGE plpgsql AS $$
DECLARE
    here oid := 'dramatiq'::regnamespace;
    installed jsonb := (SELECT definitions FROM dramatiq.schema_state);
    -- The keys, such as 'view:job', of those that are new, different or gone.
    changed text[] := ARRAY(
        SELECT key FROM jsonb_object_keys(installed || digests) AS key
        WHERE installed -> key IS DISTINCT FROM digests -> key
    );
    -- Each of our routines as it was. Replacing one changes its row's xmin.
    before jsonb := (
        SELECT jsonb_agg(jsonb_build_object(
            'id', oid, 'name', proname, 'written', xmin::text, 'rights', coalesce(proacl, acldefault('f', proowner))
        )) FROM pg_proc WHERE pronamespace = here AND installed ? ('routine:' || proname)
    );
    existing oid[] := ARRAY(SELECT oid FROM pg_proc WHERE pronamespace = here);
    -- One type may hold another, so they are replaced together.
    new_types boolean := EXISTS (SELECT FROM unnest(changed) AS key WHERE key LIKE 'type:%');
    brief text := current_setting('lock_timeout');
    rebind boolean;
    definition text[];
    one record;
    rights aclitem[];
    granted record;
BEGIN
    FOR one IN
        SELECT oid FROM pg_type WHERE new_types AND typnamespace = here AND installed ? ('type:' || typname)
    LOOP
        CALL dramatiq.migrate_retire('TYPE', one.oid::regtype::text, 'retired_' || one.oid);
    END LOOP;

    FOREACH definition SLICE 1 IN ARRAY wanted LOOP
        IF definition[1] = 'type' AND new_types THEN
            EXECUTE definition[3];
        ELSIF definition[1] = 'routine' THEN
            -- Replace unchanged routines too, so that every session compiles them afresh against the new types.
            BEGIN
                EXECUTE 'CREATE OR REPLACE' || substr(definition[3], 7);
            EXCEPTION WHEN invalid_function_definition OR wrong_object_type THEN
                -- The routine's result or a parameter's name has changed. Create it under a temporary name, find the
                -- old overload with the same parameter types, and retire that.
                EXECUTE regexp_replace(definition[3], 'dramatiq\.\w+', 'dramatiq.migrate_probe');
                SELECT old.oid INTO STRICT one
                FROM pg_proc AS old JOIN pg_proc AS probe USING (pronamespace, proargtypes)
                WHERE pronamespace = here AND old.proname = definition[2] AND probe.proname = 'migrate_probe';
                CALL dramatiq.migrate_retire('ROUTINE', one.oid::regprocedure::text, 'retired_' || one.oid);
                EXECUTE format('ALTER ROUTINE dramatiq.migrate_probe RENAME TO %I', definition[2]);
            END;
        END IF;
    END LOOP;

    FOR one IN
        SELECT old.oid, EXISTS (
            SELECT FROM pg_proc AS new
            WHERE new.pronamespace = here AND new.proname = old.proname AND new.oid <> old.oid
                AND old.pronargs - old.pronargdefaults <= new.pronargs
                AND new.pronargs - new.pronargdefaults <= old.pronargs
        ) AS ambiguous
        FROM pg_proc AS old JOIN jsonb_to_recordset(before) AS was (id oid, written text) ON old.oid = was.id
        WHERE old.xmin::text = was.written
    LOOP
        CALL dramatiq.migrate_retire(
            'ROUTINE', one.oid::regprocedure::text, CASE WHEN one.ambiguous THEN 'retired_' || one.oid END
        );
    END LOOP;

    -- A role that could call a routine can call its replacement. A routine with a new name gets the grants of `wake`,
    -- which all senders and workers need.
    FOR one IN SELECT oid, proname, proacl, proowner FROM pg_proc WHERE pronamespace = here AND oid <> ALL (existing) LOOP
        SELECT was.rights INTO rights FROM jsonb_to_recordset(before) AS was (name text, rights aclitem[])
        WHERE name IN (one.proname, 'wake') ORDER BY name <> one.proname LIMIT 1;
        CONTINUE WHEN rights IS NULL OR rights = coalesce(one.proacl, acldefault('f', one.proowner));
        EXECUTE format('REVOKE ALL ON ROUTINE %s FROM PUBLIC', one.oid::regprocedure);
        FOR granted IN SELECT * FROM aclexplode(rights) LOOP
            EXECUTE format(
                'GRANT EXECUTE ON ROUTINE %s TO %s', one.oid::regprocedure,
                coalesce(nullif(granted.grantee, 0)::regrole::text, 'PUBLIC')
            );
        END LOOP;
    END LOOP;

    -- Views and triggers take table locks, so they come last. Only those that have changed are replaced, unless one
    -- uses a retired routine (`rebind`).
    rebind := EXISTS (
        SELECT FROM pg_depend JOIN pg_proc ON refclassid = 'pg_proc'::regclass AND refobjid = pg_proc.oid
        WHERE classid IN ('pg_rewrite'::regclass, 'pg_trigger'::regclass) AND pronamespace = here
            AND obj_description(pg_proc.oid, 'pg_proc') = 'Retired by mainline-jobs migrate'
    );
    -- First take the lock that makes autovacuum give way. It stops no reader or writer, so it needs no timeout.
    PERFORM set_config('lock_timeout', '0', true);
    FOR one IN
        SELECT tgrelid::regclass::text AS name FROM pg_trigger
        WHERE installed ? ('trigger:' || tgname) AND (rebind OR 'trigger:' || tgname = ANY (changed))
            AND tgrelid IN (SELECT oid FROM pg_class WHERE relnamespace = here)
        UNION
        SELECT substring(wanted[n][3] FROM '\mON\s+(dramatiq\.\w+)') FROM generate_subscripts(wanted, 1) AS n
        WHERE wanted[n][1] = 'trigger' AND 'trigger:' || wanted[n][2] = ANY (changed)
        UNION
        SELECT indrelid::regclass::text FROM generate_subscripts(wanted, 1) AS n
        JOIN pg_index ON indexrelid = to_regclass(substring(wanted[n][3] FROM '^DROP INDEX IF EXISTS (\S+)'))
    LOOP
        EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', one.name);
    END LOOP;
    PERFORM set_config('lock_timeout', brief, true);

    FOREACH definition SLICE 1 IN ARRAY wanted LOOP
        CONTINUE WHEN definition[1] <> 'view' OR NOT (rebind OR 'view:' || definition[2] = ANY (changed));
        SELECT relacl INTO rights FROM pg_class WHERE relnamespace = here AND relname IN (definition[2], 'job')
        ORDER BY relname <> definition[2] LIMIT 1;
        BEGIN
            EXECUTE 'CREATE OR REPLACE' || substr(definition[3], 7);
        EXCEPTION WHEN invalid_table_definition THEN
            EXECUTE format('DROP VIEW dramatiq.%I; %s', definition[2], definition[3]);
        END;
        FOR granted IN SELECT * FROM aclexplode(rights) LOOP
            EXECUTE format(
                'GRANT %s ON dramatiq.%I TO %s', granted.privilege_type, definition[2],
                coalesce(nullif(granted.grantee, 0)::regrole::text, 'PUBLIC')
            );
        END LOOP;
    END LOOP;
    FOR one IN
        SELECT oid FROM pg_class
        WHERE relnamespace = here AND installed ? ('view:' || relname) AND NOT digests ? ('view:' || relname)
        ORDER BY oid DESC
    LOOP
        EXECUTE format('DROP VIEW %s', one.oid::regclass);
    END LOOP;

    FOR one IN
        SELECT tgname, tgrelid FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
        WHERE relnamespace = here AND installed ? ('trigger:' || tgname)
            AND (rebind OR 'trigger:' || tgname = ANY (changed))
    LOOP
        EXECUTE format('DROP TRIGGER %I ON %s', one.tgname, one.tgrelid::regclass);
    END LOOP;
    FOREACH definition SLICE 1 IN ARRAY wanted LOOP
        IF definition[1] = 'other'
            OR definition[1] = 'trigger' AND (rebind OR 'trigger:' || definition[2] = ANY (changed))
        THEN
            EXECUTE definition[3];
        END IF;
    END LOOP;
END
$$;
