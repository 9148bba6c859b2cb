-- In Unix nanoseconds. Older rows get theirs when the catalog is next opened.
ALTER TABLE templates ADD COLUMN created_at BIGINT;
-- The sandbox that a snapshot was made from.
ALTER TABLE templates ADD COLUMN sandbox TEXT;
-- In Unix seconds.
ALTER TABLE templates ADD COLUMN used_at BIGINT;

CREATE INDEX templates_by_age ON templates (created_at, id);
CREATE INDEX snapshots_by_age ON templates (created_at, id) WHERE sandbox IS NOT NULL;
CREATE INDEX snapshots_by_sandbox ON templates (sandbox, created_at, id) WHERE sandbox IS NOT NULL;
CREATE INDEX templates_by_use ON templates (used_at);
