-- The ID of the first sandbox that each descends from, through forks and snapshots. An older one is its own first.

ALTER TABLE sandboxes ADD COLUMN founder TEXT;
UPDATE sandboxes SET founder = id;
CREATE INDEX sandboxes_by_founder ON sandboxes (project, founder, started_at, id);

ALTER TABLE endings ADD COLUMN founder TEXT;
UPDATE endings SET founder = id;
CREATE INDEX endings_by_founder ON endings (project, founder, started_at, id);

-- Only a snapshot has one.
ALTER TABLE templates ADD COLUMN founder TEXT;
UPDATE templates SET founder = sandbox WHERE sandbox IS NOT NULL;
CREATE INDEX snapshots_by_founder ON templates (project, founder, created_at, id) WHERE founder IS NOT NULL;
