CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

CREATE TABLE names (
    name TEXT PRIMARY KEY,
    template TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE
);

CREATE INDEX names_by_template ON names (template);
