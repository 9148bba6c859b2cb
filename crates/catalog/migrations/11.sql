-- What Docker's API adds to sandboxes. Times are in Unix nanoseconds.

-- The ID is the sandbox's. The row is written first, and outlives the sandbox for as long as its ending does.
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
    UNIQUE (project, name)
);

-- Networks and volumes.
CREATE TABLE container_resources (
    project TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    record TEXT NOT NULL,
    -- The container that last started with it, or the empty text.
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
