-- A tenant can be paused too. Version 1 reads only the scopes that it knows, so it passes these rows over.
ALTER TABLE dramatiq.paused
    DROP CONSTRAINT paused_scope_check,
    ADD CONSTRAINT paused_scope_check CHECK (scope IN ('queue', 'kind', 'tenant'));
