-- A dump of a store that format 1 wrote.
BEGIN TRANSACTION;
CREATE TABLE answers (request_id TEXT PRIMARY KEY, time REAL NOT NULL, answer TEXT NOT NULL);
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
    UNIQUE (rollout_id, attempt_id),
    UNIQUE (rollout_id, sequence_id)
);
INSERT INTO "attempts" VALUES('ro-daa0a4452499','at-6d32518c',1,1.79819225605051159861e+09,1.79819225605329489708e+09,'succeeded','w',1.79819225605306434638e+09,'{}');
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
    UNIQUE (rollout_id, attempt_id, sequence_id)
);
INSERT INTO "calls" VALUES('ro-daa0a4452499','at-6d32518c',1,NULL,0,0,1.0,0,'stop',0,1,0,'',0,0.0,1.0,X'0100000002000000',X'0300000004000000',X'000040C0000080C0','[{"role": "user", "content": "1"}, {"role": "user", "content": "2"}]','"reply"');
CREATE TABLE groups (
    group_id TEXT NOT NULL UNIQUE,
    step INTEGER NOT NULL,
    mode TEXT NOT NULL,
    discarded INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "groups" VALUES('gr-92a99014ed6d',1,'train',0);
INSERT INTO "groups" VALUES('gr-221723fddc68',2,'train',0);
CREATE TABLE notices (
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    sequence_id INTEGER NOT NULL,
    code TEXT NOT NULL,
    message TEXT NOT NULL,
    UNIQUE (rollout_id, attempt_id, sequence_id, code)
);
CREATE TABLE queue (place INTEGER PRIMARY KEY, rollout_id TEXT NOT NULL UNIQUE);
INSERT INTO "queue" VALUES(1,'ro-66a5ae7dc433');
CREATE TABLE resources (
    resources_id TEXT NOT NULL UNIQUE,
    create_time REAL NOT NULL,
    update_time REAL NOT NULL,
    version INTEGER NOT NULL,
    resources TEXT NOT NULL
);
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
    trained_in INTEGER  -- the step
);
INSERT INTO "rollouts" VALUES('ro-daa0a4452499','"done"',1.79819225604963755602e+09,1.79819225605341911312e+09,'train',NULL,'succeeded','{"timeout_seconds": null, "unresponsive_seconds": null, "max_attempts": 1, "retry_condition": []}','{}',2,'gr-92a99014ed6d',61902501928514794,1);
INSERT INTO "rollouts" VALUES('ro-66a5ae7dc433','"waiting"',1.7981922560543165207e+09,NULL,'train',NULL,'queuing','{"timeout_seconds": null, "unresponsive_seconds": null, "max_attempts": 1, "retry_condition": []}','{}',0,'gr-221723fddc68',33483370596087607,NULL);
CREATE TABLE spans (
    rollout_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    span_id TEXT NOT NULL,
    sequence_id INTEGER NOT NULL,
    reward REAL,
    span TEXT NOT NULL,
    UNIQUE (rollout_id, attempt_id, span_id)
);
INSERT INTO "spans" VALUES('ro-daa0a4452499','at-6d32518c','7a87b3fe62354434',2,0.5,'{"name": "agentlightning.annotation", "status": {"status_code": "OK", "description": null}, "attributes": {"agentlightning.reward.0.name": "primary", "agentlightning.reward.0.value": 0.5}, "start_time": 1798192256.0525212, "end_time": 1798192256.0525212, "rollout_id": "ro-daa0a4452499", "attempt_id": "at-6d32518c", "sequence_id": 2, "trace_id": "fd09bd7fefa3ffc516ed7c5380b06bb0", "span_id": "7a87b3fe62354434", "parent_id": null, "events": [], "links": [], "context": null, "parent": null, "resource": {}}');
CREATE TABLE steps (step INTEGER PRIMARY KEY, metrics TEXT NOT NULL);
INSERT INTO "steps" VALUES(1,'{"train/reward": 0.5}');
CREATE TABLE weights (version INTEGER NOT NULL, path TEXT);
INSERT INTO "weights" VALUES(1,'weights');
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
INSERT INTO "workers" VALUES('w','idle','null',NULL,1.79819225605010366442e+09,1.7981922560515906811e+09,1.79819225605332684517e+09,NULL,NULL);
CREATE INDEX rollouts_by_group ON rollouts (group_id) WHERE group_id IS NOT NULL;
CREATE INDEX open_attempts ON attempts (worker_id) WHERE end_time IS NULL;
CREATE INDEX resources_by_time ON resources (update_time);
CREATE INDEX groups_by_step ON groups (step, mode);
CREATE INDEX answers_by_time ON answers (time);
COMMIT;
