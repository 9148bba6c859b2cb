-- Secrets, lifecycle events, webhooks and volumes. Times are in Unix nanoseconds.

CREATE TABLE secrets (
    project TEXT NOT NULL,
    id TEXT NOT NULL,
    name TEXT NOT NULL,
    reference TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    version BIGINT NOT NULL,
    record TEXT NOT NULL,
    -- Encrypted. Only the current version's is kept.
    value TEXT NOT NULL,
    PRIMARY KEY (project, id),
    UNIQUE (project, name)
);
CREATE INDEX secrets_by_reference ON secrets (project, reference);

-- Each project's certificate authority for the egress proxy, encrypted.
CREATE TABLE authorities (
    project TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE events (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    kind TEXT NOT NULL,
    happened_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX events_by_project ON events (project, happened_at, id);
CREATE INDEX events_by_sandbox ON events (sandbox, happened_at, id);
CREATE INDEX events_by_time ON events (happened_at);

CREATE TABLE webhooks (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    record TEXT NOT NULL,
    -- Encrypted.
    value TEXT NOT NULL
);
CREATE INDEX webhooks_by_project ON webhooks (project);

-- The kinds of event that each webhook takes. One that is disabled has no rows.
CREATE TABLE webhook_kinds (
    project TEXT NOT NULL,
    kind TEXT NOT NULL,
    webhook TEXT NOT NULL,
    PRIMARY KEY (project, kind, webhook)
);

-- The events that a webhook has yet to accept.
CREATE TABLE webhook_deliveries (
    webhook TEXT NOT NULL,
    event TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    due_at BIGINT NOT NULL,
    PRIMARY KEY (webhook, event)
);
CREATE INDEX webhook_deliveries_by_time ON webhook_deliveries (webhook, due_at);

CREATE TABLE webhook_attempts (
    id TEXT PRIMARY KEY,
    webhook TEXT NOT NULL,
    event TEXT NOT NULL,
    attempted_at BIGINT NOT NULL,
    has_failed BOOLEAN NOT NULL,
    millis BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX webhook_attempts_by_event ON webhook_attempts (event, webhook);
CREATE INDEX webhook_attempts_by_time ON webhook_attempts (webhook, attempted_at);

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    -- A volume that has been deleted has none. Its row stays until its chunks are gone from the store.
    name TEXT,
    -- When it was made, or else deleted.
    changed_at BIGINT NOT NULL,
    max_bytes BIGINT NOT NULL,
    used_bytes BIGINT NOT NULL,
    -- Each change adds one, which also makes changes take turns.
    revision BIGINT NOT NULL,
    -- The revision from which its journal in the store describes all of it, or 0 if that does not.
    journal_since BIGINT NOT NULL,
    UNIQUE (project, name)
);

-- The entries of volumes' journals that are not in the store yet.
CREATE TABLE volume_outbox (
    volume TEXT NOT NULL,
    revision BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (volume, revision)
);

CREATE TABLE volume_inodes (
    volume TEXT NOT NULL,
    number BIGINT NOT NULL,
    -- For an upload that has no name yet, when it last grew. Otherwise 0.
    unnamed_at BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (volume, number)
);
CREATE INDEX volume_inodes_unnamed ON volume_inodes (unnamed_at) WHERE unnamed_at > 0;

CREATE TABLE volume_entries (
    volume TEXT NOT NULL,
    directory BIGINT NOT NULL,
    -- Each character stands for the byte of its number, because a name need not be UTF-8.
    name TEXT NOT NULL,
    inode BIGINT NOT NULL,
    -- The revision that added it. A listing goes on from such a position.
    position BIGINT NOT NULL,
    PRIMARY KEY (volume, directory, name)
);
CREATE INDEX volume_entries_in_order ON volume_entries (volume, directory, position);

-- A file's content. What no chunk covers is zeros.
CREATE TABLE volume_chunks (
    volume TEXT NOT NULL,
    inode BIGINT NOT NULL,
    position BIGINT NOT NULL,
    object TEXT NOT NULL,
    -- How many of the object's bytes count.
    length BIGINT NOT NULL,
    PRIMARY KEY (volume, inode, position)
);
CREATE INDEX volume_chunks_by_object ON volume_chunks (object);
