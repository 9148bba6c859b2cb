-- What is remembered of sandboxes that have ended. Times are in Unix nanoseconds.
CREATE TABLE endings (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL,
    project TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    ended_at BIGINT NOT NULL
);
CREATE INDEX endings_by_age ON endings (project, started_at, id);
CREATE INDEX endings_by_end ON endings (ended_at);

-- Sandboxes and templates whose root in the store may disagree with their record, because both are being changed.
CREATE TABLE intents (
    id TEXT PRIMARY KEY,
    subject TEXT NOT NULL,
    project TEXT NOT NULL,
    node TEXT NOT NULL
);
