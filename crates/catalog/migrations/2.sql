-- Times are in Unix seconds.

ALTER TABLE sandboxes ADD COLUMN expires_at BIGINT;
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at) WHERE expires_at IS NOT NULL;

-- Requests that came with an idempotency key. One that has not finished has no reply.
CREATE TABLE requests (
    key TEXT PRIMARY KEY,
    fingerprint TEXT NOT NULL,
    reply TEXT,
    received_at BIGINT NOT NULL
);
CREATE INDEX requests_by_age ON requests (received_at);
