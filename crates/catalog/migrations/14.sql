-- Room that is known to be left under each quota. Leases take from it without counting the project's sandboxes. Nothing is
-- given back to it, so it may be too low. An admission that finds too little counts them all, and sets it anew.
CREATE TABLE quota_headroom (
    project TEXT PRIMARY KEY,
    -- The record of the quota that it was counted under. It means nothing under another.
    quota TEXT NOT NULL,
    running BIGINT NOT NULL,
    vcpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    sandboxes BIGINT NOT NULL
);

CREATE INDEX reservations_by_project ON reservations (project);
