-- Everything belongs to a project, and what is older to `default`. Times are in Unix nanoseconds.

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    hash TEXT NOT NULL UNIQUE,
    record TEXT NOT NULL
);

CREATE TABLE quotas (
    project TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

-- What has been admitted under a quota, and may have no record yet. One for a template has no sizes.
CREATE TABLE reservations (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    -- The ID of the sandbox or the template.
    subject TEXT NOT NULL,
    -- The node that admitted it.
    node TEXT NOT NULL,
    vcpus BIGINT,
    memory_mib BIGINT
);

ALTER TABLE sandboxes ADD COLUMN project TEXT NOT NULL DEFAULT 'default';
-- Older rows get these when the catalog is next opened.
ALTER TABLE sandboxes ADD COLUMN vcpus BIGINT;
ALTER TABLE sandboxes ADD COLUMN memory_mib BIGINT;
DROP INDEX sandboxes_by_age;
DROP INDEX sandboxes_by_state;
CREATE INDEX sandboxes_by_age ON sandboxes (project, started_at, id);
CREATE INDEX sandboxes_by_state ON sandboxes (project, is_paused, started_at, id);

ALTER TABLE templates ADD COLUMN project TEXT NOT NULL DEFAULT 'default';
DROP INDEX templates_by_age;
DROP INDEX snapshots_by_age;
DROP INDEX snapshots_by_sandbox;
DROP INDEX templates_by_family;
CREATE INDEX templates_by_age ON templates (project, created_at, id);
CREATE INDEX snapshots_by_age ON templates (project, created_at, id) WHERE sandbox IS NOT NULL;
CREATE INDEX snapshots_by_sandbox ON templates (project, sandbox, created_at, id) WHERE sandbox IS NOT NULL;
CREATE INDEX templates_by_family ON templates (project, family, created_at, id) WHERE family IS NOT NULL;
-- Finds the rows from before version 3 that are still to be filled.
CREATE INDEX templates_unfilled ON templates (id) WHERE created_at IS NULL;

ALTER TABLE builds ADD COLUMN project TEXT NOT NULL DEFAULT 'default';
DROP INDEX builds_by_family;
DROP INDEX builds_under_way;
CREATE INDEX builds_by_family ON builds (project, family, created_at);
CREATE INDEX builds_under_way ON builds (project, created_at) WHERE NOT has_ended;

-- SQLite cannot change a primary key, so these three are made anew.

CREATE TABLE new_names (
    project TEXT NOT NULL,
    name TEXT NOT NULL,
    template TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    PRIMARY KEY (project, name)
);
INSERT INTO new_names SELECT 'default', name, template FROM names;
DROP TABLE names;
ALTER TABLE new_names RENAME TO names;
CREATE INDEX names_by_template ON names (template);

CREATE TABLE new_published (
    project TEXT NOT NULL,
    family TEXT NOT NULL,
    PRIMARY KEY (project, family)
);
INSERT INTO new_published SELECT 'default', family FROM published;
DROP TABLE published;
ALTER TABLE new_published RENAME TO published;

CREATE TABLE new_requests (
    project TEXT NOT NULL,
    key TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    reply TEXT,
    -- In Unix seconds.
    received_at BIGINT NOT NULL,
    PRIMARY KEY (project, key)
);
INSERT INTO new_requests SELECT 'default', key, fingerprint, reply, received_at FROM requests;
DROP TABLE requests;
ALTER TABLE new_requests RENAME TO requests;
CREATE INDEX requests_by_age ON requests (received_at);
