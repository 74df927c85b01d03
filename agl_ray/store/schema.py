"""The tables of the store. To change them, raise the format and add a migration from the last released one."""

APPLICATION_ID = 0x41474C52  # "AGLR"
FORMAT_VERSION = 7

# Columns that hold JSON text, in any table.
JSON_COLUMNS = frozenset(
    {"input", "config", "metadata", "resources", "heartbeat_stats", "span", "messages", "text", "message", "metrics"}
    | {"reply", "tools", "advantage", "reward_weights", "judgement"}
)

# In these, the data of an image's URL is replaced by its digest.
COLUMNS_WITH_IMAGES = frozenset({"input", "span"})

_NEW_INDEXES = """
CREATE INDEX calls_by_length ON calls (rollout_id, attempt_id, transcript_length);
CREATE INDEX calls_by_version ON calls (rollout_id, attempt_id, version) WHERE received AND role = 'policy';
CREATE INDEX busy_replicas ON attempts (replica) WHERE end_time IS NULL AND replica NOT NULL;
"""

_TRIES = """
-- The requests of open attempts whose client counts its retries. One that is sent again is superseded.
CREATE TABLE tries (
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    sequence_id INTEGER NOT NULL,
    digest TEXT NOT NULL,
    retry INTEGER NOT NULL,
    superseded INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (rollout_id, attempt_id, sequence_id)
) WITHOUT ROWID;
"""

_IMAGES = """
CREATE TABLE images (
    image_id INTEGER NOT NULL UNIQUE,  -- negative. It stands for each of the image's placeholders in a call's ids
    digest TEXT NOT NULL UNIQUE,
    media_type TEXT NOT NULL,
    data BLOB NOT NULL
);
"""

TABLES = f"""
CREATE TABLE rollouts (
    rollout_id TEXT NOT NULL UNIQUE,
    input TEXT NOT NULL,
    start_time REAL NOT NULL,
    end_time REAL,
    mode TEXT,
    resources_id TEXT,
    status TEXT NOT NULL,
    config TEXT NOT NULL,
    metadata TEXT NOT NULL,
    last_sequence_id INTEGER NOT NULL DEFAULT 0,  -- of its spans and calls, across attempts
    group_id TEXT,
    seed INTEGER,
    trained_in INTEGER,  -- the step
    reward REAL,  -- copied here when it succeeds, so that rollouts can be filtered by it
    advantage TEXT NOT NULL DEFAULT '[]'  -- one for all its trained calls, or one each
);
CREATE INDEX rollouts_by_status ON rollouts (status);
CREATE INDEX rollouts_by_group ON rollouts (group_id) WHERE group_id IS NOT NULL;

-- Exactly the rollouts that are queuing or requeuing, first in first out.
CREATE TABLE queue (place INTEGER PRIMARY KEY, rollout_id TEXT NOT NULL UNIQUE);

CREATE TABLE attempts (
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    sequence_id INTEGER NOT NULL,
    start_time REAL NOT NULL,
    end_time REAL,
    status TEXT NOT NULL,
    worker_id TEXT,
    last_heartbeat_time REAL,
    metadata TEXT NOT NULL,
    lease_until REAL,  -- NULL unless a runner has promised to renew it
    ending TEXT,  -- unless it succeeded: 'failed', 'no_reward' or 'lost'
    policy_name TEXT,  -- the first undeclared model name that it called
    replica INTEGER,  -- the one that samples its calls, if the run has several
    UNIQUE (rollout_id, attempt_id),
    UNIQUE (rollout_id, sequence_id)
);
CREATE INDEX open_attempts ON attempts (worker_id) WHERE end_time IS NULL;

CREATE TABLE spans (
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    span_id TEXT NOT NULL,
    sequence_id INTEGER NOT NULL,
    reward REAL,
    span TEXT NOT NULL,
    UNIQUE (rollout_id, attempt_id, span_id)
);

-- A call keeps only what it adds to its parent, an earlier call of the same attempt. Its prompt is the first
-- `shared_ids` of the parent's prompt and output, then `new_ids`; its messages are built the same way.
-- Ids are little-endian int32 and logprobs float32.
CREATE TABLE calls (
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    sequence_id INTEGER NOT NULL,
    parent INTEGER,
    shared_ids INTEGER NOT NULL,
    shared_messages INTEGER NOT NULL,
    temperature REAL NOT NULL,
    version INTEGER NOT NULL,
    finish_reason TEXT NOT NULL,
    forked INTEGER NOT NULL,
    received INTEGER NOT NULL DEFAULT 1,  -- 0 if the agent hung up first: such a call is never trained on
    transcript_length INTEGER NOT NULL,
    transcript_digest TEXT NOT NULL,
    transcript_messages INTEGER NOT NULL,
    start_time REAL NOT NULL,
    end_time REAL NOT NULL,
    new_ids BLOB NOT NULL,
    output_ids BLOB NOT NULL,
    logprobs BLOB NOT NULL,
    messages TEXT NOT NULL,
    text TEXT NOT NULL,
    traced_as TEXT,
    reply TEXT NOT NULL DEFAULT 'null',  -- the message, unless it is just `text`
    tools TEXT NOT NULL DEFAULT 'null',  -- null: those of its parent, or none
    grammar TEXT,
    shared_train_ids INTEGER,  -- the ids of the request's `train_messages`, stored like those of its prompt
    new_train_ids BLOB,
    role TEXT NOT NULL DEFAULT 'policy',
    in_judge INTEGER,  -- this and `agent` are NULL if the request did not say
    agent TEXT,
    later_versions BLOB,  -- of each output token, if the weights changed in mid-reply
    placeholder_id INTEGER,  -- if its prompt has images
    UNIQUE (rollout_id, attempt_id, sequence_id)
);

CREATE TABLE resources (
    resources_id TEXT NOT NULL UNIQUE,
    create_time REAL NOT NULL,
    update_time REAL NOT NULL,
    version INTEGER NOT NULL,
    resources TEXT NOT NULL
);
CREATE INDEX resources_by_time ON resources (update_time);

CREATE TABLE workers (
    worker_id TEXT NOT NULL UNIQUE,
    status TEXT NOT NULL DEFAULT 'unknown',
    heartbeat_stats TEXT NOT NULL DEFAULT 'null',
    last_heartbeat_time REAL,
    last_dequeue_time REAL,
    last_busy_time REAL,
    last_idle_time REAL,
    current_rollout_id TEXT,
    current_attempt_id TEXT
);

-- A training group is queued for a place in the order of tasks: `queued_for` and `position`. It is `pooled` until a
-- step takes it. One that is both pooled and discarded has yet to be replaced.
CREATE TABLE groups (
    group_id TEXT NOT NULL UNIQUE,
    run_id TEXT NOT NULL,
    step INTEGER NOT NULL,
    mode TEXT NOT NULL,
    agent_match TEXT,
    discarded INTEGER NOT NULL DEFAULT 0,
    queued_for INTEGER,
    position INTEGER,
    pooled INTEGER NOT NULL DEFAULT 0,
    stale_in INTEGER,  -- the step that dropped it, since its weights were too old
    source TEXT,  -- of its task, if the run names sources
    task_index INTEGER,  -- that task's place in its source
    reward_weights TEXT NOT NULL DEFAULT 'null',  -- by the name of a reward part
    judgement TEXT NOT NULL DEFAULT 'null'  -- of a group reward: scores and reasons by rollout, or an error
);
CREATE INDEX groups_by_step ON groups (run_id, step, mode);
CREATE INDEX groups_by_place ON groups (run_id, queued_for, position);
CREATE INDEX pooled_groups ON groups (run_id) WHERE pooled;
CREATE INDEX stale_groups ON groups (run_id, stale_in) WHERE stale_in IS NOT NULL;

CREATE TABLE steps (run_id TEXT NOT NULL, step INTEGER NOT NULL, metrics TEXT NOT NULL, PRIMARY KEY (run_id, step));

-- The weights that each run's replicas should serve.
CREATE TABLE weights (run_id TEXT NOT NULL, version INTEGER NOT NULL, path TEXT, published_at REAL NOT NULL);
CREATE UNIQUE INDEX weights_by_run ON weights (run_id);

CREATE TABLE notices (
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    sequence_id INTEGER NOT NULL,
    code TEXT NOT NULL,
    message TEXT NOT NULL,
    of_side_call INTEGER,  -- NULL if the request did not say
    UNIQUE (rollout_id, attempt_id, sequence_id, code)
);

-- Recent answers to writes that must not happen twice, by request id.
CREATE TABLE answers (request_id TEXT PRIMARY KEY, time REAL NOT NULL, answer TEXT NOT NULL);
CREATE INDEX answers_by_time ON answers (time);

-- A rollout that a swarm client runs. It has a task, and joins a group, only after it has ended.
CREATE TABLE episodes (
    rollout_id TEXT NOT NULL UNIQUE,
    run_id TEXT NOT NULL,
    client_id TEXT NOT NULL,
    claim_id TEXT NOT NULL UNIQUE,
    key_digest TEXT NOT NULL UNIQUE,  -- SHA-256; the key itself is kept nowhere
    version INTEGER NOT NULL,  -- of the weights when it was claimed
    task_id TEXT,
    reward REAL,
    usable INTEGER NOT NULL DEFAULT 0,  -- it ended with a reward, after a call
    metrics TEXT NOT NULL DEFAULT '{{}}',
    waited INTEGER NOT NULL DEFAULT 0,  -- a step has passed it over, since its group was short
    pooled INTEGER NOT NULL DEFAULT 1  -- 0 once a step has taken it
);
CREATE INDEX pooled_episodes ON episodes (run_id) WHERE pooled;
{_NEW_INDEXES}{_TRIES}{_IMAGES}"""

# By the format that it starts from, each leads to the next.
MIGRATIONS = {
    6: f"""
ALTER TABLE attempts ADD COLUMN ending TEXT;
UPDATE attempts SET ending = 'failed'
    WHERE status IN ('failed', 'timeout') AND NOT instr(coalesce(metadata, ''), '"network_fault": true')
    AND (rollout_id, attempt_id) IN (SELECT rollout_id, attempt_id FROM calls WHERE received)
    AND rollout_id NOT IN (SELECT rollout_id FROM episodes);
ALTER TABLE attempts ADD COLUMN policy_name TEXT;
ALTER TABLE attempts ADD COLUMN replica INTEGER;

ALTER TABLE calls ADD COLUMN role TEXT NOT NULL DEFAULT 'policy';
ALTER TABLE calls ADD COLUMN in_judge INTEGER;
ALTER TABLE calls ADD COLUMN agent TEXT;
ALTER TABLE calls ADD COLUMN later_versions BLOB;
ALTER TABLE calls ADD COLUMN placeholder_id INTEGER;
ALTER TABLE notices ADD COLUMN of_side_call INTEGER;
ALTER TABLE groups ADD COLUMN source TEXT;
ALTER TABLE groups ADD COLUMN task_index INTEGER;
ALTER TABLE groups ADD COLUMN reward_weights TEXT NOT NULL DEFAULT 'null';
ALTER TABLE groups ADD COLUMN judgement TEXT NOT NULL DEFAULT 'null';

{_NEW_INDEXES}{_TRIES}{_IMAGES}"""
}
