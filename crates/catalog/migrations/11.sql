-- What Docker's API adds to sandboxes. Times are in Unix nanoseconds.

-- A sandbox's first container has the sandbox's ID. Its row is written first. Every row outlives its sandbox for as long
-- as the sandbox's ending does.
CREATE TABLE containers (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    -- A container that has been removed has none.
    name TEXT,
    created_at BIGINT NOT NULL,
    record TEXT NOT NULL,
    -- A copy of what its guest last reported. Only a later revision replaces it.
    status TEXT NOT NULL,
    revision BIGINT NOT NULL,
    sandbox TEXT NOT NULL,
    UNIQUE (project, name)
);
CREATE INDEX containers_by_sandbox ON containers (sandbox);

-- The sandbox for the containers that have something in common: a Compose project, a network or a volume.
CREATE TABLE container_groups (
    project TEXT NOT NULL,
    name TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    PRIMARY KEY (project, name)
);

-- Networks and volumes.
CREATE TABLE container_resources (
    project TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    record TEXT NOT NULL,
    -- For a volume, the sandbox in which it was last used. Otherwise the empty text.
    holder TEXT NOT NULL,
    PRIMARY KEY (project, kind, name)
);

CREATE TABLE container_events (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    happened_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX container_events_by_time ON container_events (project, happened_at);
