-- The name, without a tag, that a template was built under.
ALTER TABLE templates ADD COLUMN family TEXT;
CREATE INDEX templates_by_family ON templates (family, created_at, id) WHERE family IS NOT NULL;

CREATE TABLE published (
    family TEXT PRIMARY KEY
);

CREATE TABLE builds (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL,
    family TEXT NOT NULL,
    -- In Unix nanoseconds.
    created_at BIGINT NOT NULL,
    has_ended BOOLEAN NOT NULL
);
CREATE INDEX builds_by_family ON builds (family, created_at);
CREATE INDEX builds_by_age ON builds (created_at);
CREATE INDEX builds_under_way ON builds (id) WHERE NOT has_ended;

CREATE TABLE build_logs (
    build TEXT NOT NULL REFERENCES builds (id) ON DELETE CASCADE,
    position BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (build, position)
);
