-- The servers that use this catalog. One that has been silent for too long is deleted.
CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    -- New at each start of its server.
    run TEXT NOT NULL,
    -- Counts its heartbeats.
    beat BIGINT NOT NULL,
    record TEXT NOT NULL
);

-- The only node that may change it. One that does not run and is durable needs none.
ALTER TABLE sandboxes ADD COLUMN node TEXT REFERENCES nodes (id);
CREATE INDEX sandboxes_by_node ON sandboxes (node) WHERE node IS NOT NULL;
-- Older rows get this, and their node, when the catalog is next opened.
ALTER TABLE sandboxes ADD COLUMN access_token TEXT;

-- The node that has it alone, until it is in the store.
ALTER TABLE templates ADD COLUMN staged_on TEXT;
CREATE INDEX templates_staged ON templates (staged_on) WHERE staged_on IS NOT NULL;

-- Once it has been started.
ALTER TABLE builds ADD COLUMN node TEXT;

-- That of the server that carries it out.
ALTER TABLE requests ADD COLUMN run TEXT;

-- What the nodes must agree on, or tell each other.
CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

-- Work that one node does for all, and when it was last begun, in Unix seconds.
CREATE TABLE chores (
    name TEXT PRIMARY KEY,
    begun_at BIGINT NOT NULL
);

-- Which node has each tar that builds copy from. The time is in Unix seconds.
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    node TEXT NOT NULL,
    used_at BIGINT NOT NULL
);
CREATE INDEX uploads_by_use ON uploads (used_at);
