-- Grant this transaction's new tables and sequences to the roles that use the old ones, or the last release's processes
-- would fail as soon as a routine used them. A new table needs a right on both `queue` and `dependency`, which leaves
-- out dramatiq-pg's producers, whose rights are on `queue` alone.
DO $$
DECLARE
    missing record;
BEGIN
    FOR missing IN
        SELECT new.oid::regclass AS relation, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS grantee,
            CASE WHEN new.relkind = 'S' AND privilege_type = 'INSERT' THEN 'USAGE' ELSE privilege_type END AS privilege
        FROM pg_class AS new, aclexplode((SELECT relacl FROM pg_class WHERE oid = 'dramatiq.queue'::regclass))
        WHERE new.relnamespace = 'dramatiq'::regnamespace
            AND new.oid <> ALL (current_setting('dramatiq.old_relations')::oid[])
            AND CASE new.relkind
                WHEN 'S' THEN privilege_type IN ('SELECT', 'INSERT', 'UPDATE')
                WHEN 'r' THEN (grantee, privilege_type) IN (
                    SELECT grantee, privilege_type
                    FROM aclexplode((SELECT relacl FROM pg_class WHERE oid = 'dramatiq.dependency'::regclass))
                )
            END
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', missing.privilege, missing.relation, missing.grantee);
    END LOOP;
END
$$;
