-- The last day's load, latency and endings. Every node adds its own figures to the same rows.
CREATE TABLE history (
    -- The empty text for everything, or `node ID`, or `project NAME`.
    scope TEXT NOT NULL,
    -- Since the Unix epoch.
    minute BIGINT NOT NULL,
    series TEXT NOT NULL,
    samples BIGINT NOT NULL,
    total BIGINT NOT NULL,
    largest BIGINT NOT NULL,
    PRIMARY KEY (scope, minute, series)
);
CREATE INDEX history_by_age ON history (minute);

-- The last batch that each server process has added, so that one which is sent again is not added twice.
CREATE TABLE history_writers (
    id TEXT PRIMARY KEY,
    node TEXT NOT NULL,
    batch TEXT NOT NULL,
    minute BIGINT NOT NULL
);

CREATE INDEX builds_by_project ON builds (project, created_at, id);
