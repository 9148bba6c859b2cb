-- Older rows get these when the catalog is next opened. The time is in Unix nanoseconds.
ALTER TABLE sandboxes ADD COLUMN started_at BIGINT;
ALTER TABLE sandboxes ADD COLUMN is_paused BOOLEAN;

CREATE INDEX sandboxes_by_age ON sandboxes (started_at, id);
CREATE INDEX sandboxes_by_state ON sandboxes (is_paused, started_at, id);
