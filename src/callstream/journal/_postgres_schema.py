"""The tables and statements of `PostgresJournal`.

Each statement commits by itself, so a stopped or disconnected client holds no row lock. Each can be repeated after a
lost acknowledgement. Only the server's clock is used. Ids and records are UTF-8 in `bytea`, because `text` rejects NUL
and depends on the database's encoding.
"""

SCHEMA_VERSION = 1

# `key` is the SHA-256 of the run id, which may be too long for an index. A row without `status` has no records: it is
# either a new claim, or the tombstone of a deleted run, whose `number` keeps that run valid as `after`.
CREATE_SCHEMA = f"""
CREATE TABLE callstream_schema (version integer NOT NULL);
INSERT INTO callstream_schema VALUES ({SCHEMA_VERSION});
CREATE TABLE callstream_runs (
    key bytea PRIMARY KEY,
    id bytea,
    number bigint UNIQUE,
    status text,
    updated timestamptz NOT NULL DEFAULT now(),
    record_count integer NOT NULL DEFAULT 0,
    lease_token uuid,
    lease_renewed timestamptz,
    lease_duration interval
);
CREATE SEQUENCE callstream_run_numbers OWNED BY callstream_runs.number;
CREATE INDEX ON callstream_runs (status, number);
CREATE INDEX ON callstream_runs (substr(id, 1, 256));
CREATE TABLE callstream_records (
    run bigint,
    position integer,
    data bytea NOT NULL,
    PRIMARY KEY (run, position)
)
"""

SELECT_VERSION = "SELECT version FROM callstream_schema"

# An append must be durable even where the server's default is an asynchronous commit.
CONFIGURE_SESSION = """
SET lock_timeout = '2s';
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""

# No owner could renew while the server was down, so a server start renews every lease.
_IS_LEASED = """(
    run.lease_token IS NOT NULL AND greatest(run.lease_renewed, pg_postmaster_start_time()) + run.lease_duration > now()
)"""

CLAIM_RUN = f"""
INSERT INTO callstream_runs AS run (key, lease_token, lease_renewed, lease_duration)
VALUES (%(key)s, %(token)s, now(), %(duration)s)
ON CONFLICT (key) DO UPDATE
SET lease_token = excluded.lease_token, lease_renewed = now(), lease_duration = excluded.lease_duration
WHERE run.lease_token = excluded.lease_token OR NOT {_IS_LEASED}
RETURNING record_count
"""

# A locked row is being appended to or claimed, and both set `lease_renewed`.
RENEW_LEASES = """
UPDATE callstream_runs SET lease_renewed = now() WHERE key IN (
    SELECT key FROM callstream_runs JOIN unnest(%(keys)b::bytea[], %(tokens)b::uuid[]) AS lease (key, lease_token)
    USING (key, lease_token) FOR UPDATE OF callstream_runs SKIP LOCKED
)
"""

RELEASE_RUN = """
WITH unused AS (DELETE FROM callstream_runs WHERE key = %(key)s AND lease_token = %(token)s AND number IS NULL)
UPDATE callstream_runs SET lease_token = NULL WHERE key = %(key)s AND lease_token = %(token)s AND number IS NOT NULL
"""

# `lease_token` is the fencing token. `record_count` equals `end` if an earlier attempt of this append was committed.
APPEND_RECORDS = """
WITH run AS (
    UPDATE callstream_runs
    SET id = %(id)s, status = %(status)s, updated = now(), lease_renewed = now(), record_count = %(end)s,
        number = CASE WHEN status IS NULL THEN nextval('callstream_run_numbers') ELSE number END
    WHERE key = %(key)s AND lease_token = %(token)s AND record_count IN (%(start)s, %(end)s)
    RETURNING number
), inserted AS (
    INSERT INTO callstream_records
    SELECT number, %(start)s + ordinal - 1, data
    FROM run, unnest(%(records)b::bytea[]) WITH ORDINALITY AS record (data, ordinal)
    ON CONFLICT DO NOTHING
)
SELECT number FROM run
"""

SELECT_RECORDS = """
SELECT data FROM callstream_records
WHERE run = (SELECT number FROM callstream_runs WHERE key = %(key)s) ORDER BY position
"""

SELECT_RUN_NUMBER = "SELECT number FROM callstream_runs WHERE key = %(key)s AND number IS NOT NULL"

DELETE_RUN = f"""
WITH tombstone AS (
    UPDATE callstream_runs SET id = NULL, status = NULL, updated = now(), record_count = 0
    WHERE key = %(key)s AND lease_token = %(token)s RETURNING number
), records AS (
    DELETE FROM callstream_records WHERE run = (SELECT number FROM tombstone)
), expired AS (
    DELETE FROM callstream_runs WHERE key IN (
        SELECT key FROM callstream_runs AS run
        WHERE status IS NULL AND updated < now() - %(retention)s AND NOT {_IS_LEASED} AND key <> %(key)s
        FOR UPDATE SKIP LOCKED
    )
)
SELECT number FROM tombstone
"""

_LISTED_STATUS = f"CASE WHEN status = 'running' AND NOT {_IS_LEASED} THEN 'interrupted' ELSE status END"
_STATUS_FILTER = f"AND status = %(stored_status)s AND {_LISTED_STATUS} = %(status)s"
# The range selects from the index, and no UTF-8 text contains the byte 0xFF.
_PREFIX_FILTER = """
AND substr(id, 1, 256) BETWEEN substr(%(prefix)s, 1, 256) AND %(prefix)s || decode('ff', 'hex')
AND substr(id, 1, length(%(prefix)s)) = %(prefix)s
"""


def build_listing_query(*, has_status: bool, has_prefix: bool) -> str:
    return f"""
    SELECT id, {_LISTED_STATUS}, updated FROM callstream_runs AS run WHERE status IS NOT NULL AND number > %(after)s
    {_STATUS_FILTER if has_status else ""} {_PREFIX_FILTER if has_prefix else ""} ORDER BY number LIMIT %(limit)s
    """
