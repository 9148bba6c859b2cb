-- The parts of each sandbox's record of commands and events. They go when the sandbox's ending does.
CREATE TABLE record_entries (
    sandbox TEXT NOT NULL,
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    project TEXT NOT NULL,
    -- In Unix nanoseconds.
    happened_at BIGINT NOT NULL,
    -- A later entry with the same ID replaces it only if this is false.
    is_final BOOLEAN NOT NULL,
    entry TEXT NOT NULL,
    PRIMARY KEY (sandbox, kind, id)
);

-- The snapshots that expire, in Unix seconds. This is no column of `templates`, whose rows older servers insert by position.
CREATE TABLE template_expiries (
    id TEXT PRIMARY KEY REFERENCES templates (id) ON DELETE CASCADE,
    expires_at BIGINT NOT NULL
);
CREATE INDEX template_expiries_by_time ON template_expiries (expires_at);

-- The parents of deleted snapshots and of forgotten sandboxes, for as long as anything of their lineage is left.
CREATE TABLE ancestors (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    founder TEXT NOT NULL,
    parent TEXT NOT NULL
);
