-- A server of version 9 can go on beside a newer one. It inserts rows without naming their columns, so no table that
-- it knows may gain one. Times are in Unix nanoseconds.

-- This index served only to fill in the rows of catalogs from before the first release.
DROP INDEX templates_unfilled;

-- What a server needs to carry on a build that has been started. The row is deleted when the build ends.
CREATE TABLE build_jobs (
    build TEXT PRIMARY KEY REFERENCES builds (id) ON DELETE CASCADE,
    -- What to build. Cancelling the build erases it.
    input TEXT,
    -- The server process that is working on it, if any.
    run TEXT,
    -- How many server processes have died while they were working on it.
    crashes BIGINT NOT NULL
);

-- The VMs of builds' steps, which count in their projects' quotas.
CREATE TABLE build_vms (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    node TEXT NOT NULL REFERENCES nodes (id) ON DELETE CASCADE,
    vcpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL
);
CREATE INDEX build_vms_by_project ON build_vms (project);

-- The layers and uploads that each project stores.
CREATE TABLE stored_objects (
    project TEXT NOT NULL,
    id TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    -- How many rows of storage_holds name it.
    holds BIGINT NOT NULL,
    PRIMARY KEY (project, id)
);

-- Why they are stored. A hold lasts while it has a template, and otherwise until it expires.
CREATE TABLE storage_holds (
    project TEXT NOT NULL,
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    -- A JSON array of IDs in stored_objects.
    objects TEXT NOT NULL,
    template TEXT REFERENCES templates (id) ON DELETE SET NULL,
    used_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (project, id)
);
CREATE INDEX storage_holds_by_template ON storage_holds (template);
CREATE INDEX storage_holds_by_expiry ON storage_holds (project, expires_at) WHERE template IS NULL;

-- A transaction that changes a project's rows in the two tables above first locks its row here.
CREATE TABLE storage_locks (
    project TEXT PRIMARY KEY
);
