BEGIN TRANSACTION;
CREATE TABLE _sqlx_migrations (
    version BIGINT PRIMARY KEY,
    description TEXT NOT NULL,
    installed_on TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP,
    success BOOLEAN NOT NULL,
    checksum BLOB NOT NULL,
    execution_time BIGINT NOT NULL
);
INSERT INTO "_sqlx_migrations" VALUES(1,'schema','2026-12-31 02:28:58',1,X'F50616D879C0EFA613A786A91FB38924F4523DFB07A6046137B72F7CFD0F9B0FA104F064C0F316F79CC46BA6540D60EB',724590);
INSERT INTO "_sqlx_migrations" VALUES(2,'schema','2026-12-31 02:28:58',1,X'F9932155148C2E2B2B72C887EB88D2201E5E7451F7B39D314A6DC34F821B75B317B61F2B1AE8549F19024D3D2A95A9D7',599424);
INSERT INTO "_sqlx_migrations" VALUES(3,'schema','2026-12-31 02:28:58',1,X'F6C77631F6754D89052903CEA91FBA2507094233CF2501EF227BF6A395CC02DF5DFFD5634F579718B94AC5806136634C',10795567);
INSERT INTO "_sqlx_migrations" VALUES(4,'schema','2026-12-31 02:28:58',1,X'21CC8F543DD1B5DA45C5BDBFE9E4B0E65B4D3EBC5882D1D76259A0236D200237ACFC3530756E1C192EEF47408D5C6A71',852882);
INSERT INTO "_sqlx_migrations" VALUES(5,'schema','2026-12-31 02:28:58',1,X'6EA022B91DFAA952D6F615C5BAF22CE469F6FBF48D44EA048C7742BDE9B9EC1A8224E7C0464077BC09EE01128495BF99',594687);
INSERT INTO "_sqlx_migrations" VALUES(6,'schema','2026-12-31 02:28:58',1,X'34A00E4D718A6F164B73313E4540F32019ABDCA8D8B372833ABDF143D9A2150F07A8A8D84CB3AAF06F7D5DC56A2DC853',9907818);
INSERT INTO "_sqlx_migrations" VALUES(7,'schema','2026-12-31 02:28:58',1,X'7BC44C0E0F706851D09CE6562F6F4240BF55F2E137956CADB4954BFCFB3BF4732193326A35F4F88C357CCDE9134D3F4C',555078);
INSERT INTO "_sqlx_migrations" VALUES(8,'schema','2026-12-31 02:28:58',1,X'AD5F6F239689962DB35FF9AF8F964A99D69FA6A9137C1444CE8D29C470B8B48CEBAE9DF03C00F1EFC2192CA7260C3032',3255205);
INSERT INTO "_sqlx_migrations" VALUES(9,'schema','2026-12-31 02:28:58',1,X'12D329D8515F51A97E84239C3DB8389FD0F92B4200BB142636F903E97D9F46A0BF8A137C37CD7357FDAA15C90FAA3BBE',4248537);
CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    hash TEXT NOT NULL UNIQUE,
    record TEXT NOT NULL
);
CREATE TABLE build_logs (
    build TEXT NOT NULL REFERENCES builds (id) ON DELETE CASCADE,
    position BIGINT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (build, position)
);
CREATE TABLE builds (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL,
    family TEXT NOT NULL,
    -- In Unix nanoseconds.
    created_at BIGINT NOT NULL,
    has_ended BOOLEAN NOT NULL
, project TEXT NOT NULL DEFAULT 'default', node TEXT);
CREATE TABLE chores (
    name TEXT PRIMARY KEY,
    begun_at BIGINT NOT NULL
);
CREATE TABLE endings (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL,
    project TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    ended_at BIGINT NOT NULL
, founder TEXT);
CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);
CREATE TABLE intents (
    id TEXT PRIMARY KEY,
    subject TEXT NOT NULL,
    project TEXT NOT NULL,
    node TEXT NOT NULL
);
CREATE TABLE "names" (
    project TEXT NOT NULL,
    name TEXT NOT NULL,
    template TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    PRIMARY KEY (project, name)
);
INSERT INTO "names" VALUES('default','tools','b22c79421d094ca9666293d6');
INSERT INTO "names" VALUES('default','note','cc7fee20ef01663b8fed99b7');
INSERT INTO "names" VALUES('default','saved','de6efb2f59798c27ee5227f8');
CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    -- New at each start of its server.
    run TEXT NOT NULL,
    -- Counts its heartbeats.
    beat BIGINT NOT NULL,
    record TEXT NOT NULL
);
INSERT INTO "nodes" VALUES('89b8e28b8f6b66354750ba4b','',0,'null');
CREATE TABLE "published" (
    project TEXT NOT NULL,
    family TEXT NOT NULL,
    PRIMARY KEY (project, family)
);
CREATE TABLE quotas (
    project TEXT PRIMARY KEY,
    record TEXT NOT NULL
);
CREATE TABLE "requests" (
    project TEXT NOT NULL,
    key TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    reply TEXT,
    -- In Unix seconds.
    received_at BIGINT NOT NULL, run TEXT,
    PRIMARY KEY (project, key)
);
CREATE TABLE reservations (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    -- The ID of the sandbox or the template.
    subject TEXT NOT NULL,
    -- The node that admitted it.
    node TEXT NOT NULL,
    vcpus BIGINT,
    memory_mib BIGINT
);
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
, expires_at BIGINT, started_at BIGINT, is_paused BOOLEAN, project TEXT NOT NULL DEFAULT 'default', vcpus BIGINT, memory_mib BIGINT, node TEXT REFERENCES nodes (id), access_token TEXT, founder TEXT);
INSERT INTO "sandboxes" VALUES('8bb785e479311682848ab8a3','{"id":"8bb785e479311682848ab8a3","project":"default","snapshot":"760d450c84c47bd0789028e0","state":{"paused":{"since":"2026-12-31T02:29:06.610700918Z","kept":"everything"}},"access_token":"af93bdc1a0da9677bbc84a0f5bc8d7031ca7d7662098152b3ef301eeaa7c40ee","started_at":"2026-12-31T02:29:04.413985343Z","settings":{"template":"b22c79421d094ca9666293d6","template_name":"tools","template_family":null,"shape":{"vcpus":1,"memory_mib":1024,"disk_mib":20480},"metadata":{"job":"x"},"env":{"WHO":"old"},"on_timeout":"kill","auto_resume":null,"retention":null,"ingress":{"is_private":true,"hides_loopback":false,"host_mask":null},"egress":{"rules":{"allow":[],"deny":["10.9.0.0/16"]},"has_internet":null,"resolved":[]}},"traffic_token":"14cecc6a9799ec958532c7d165e66ed80f441d80fb386eb34019f7e65167f895","history":[["2026-12-31T02:29:05.737830432Z","created"],["2026-12-31T02:29:06.57067465Z","captured for a snapshot or a fork"],["2026-12-31T02:29:06.690374706Z","paused"]],"captures":{"whole":null,"disk_only":null},"harm":null}',NULL,1798684144413985343,1,'default',1,1024,'89b8e28b8f6b66354750ba4b','af93bdc1a0da9677bbc84a0f5bc8d7031ca7d7662098152b3ef301eeaa7c40ee','8bb785e479311682848ab8a3');
CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
, created_at BIGINT, sandbox TEXT, used_at BIGINT, family TEXT, project TEXT NOT NULL DEFAULT 'default', staged_on TEXT, founder TEXT);
INSERT INTO "templates" VALUES('b22c79421d094ca9666293d6','{"id":"b22c79421d094ca9666293d6","project":"default","snapshot":"b22c79421d094ca9666293d6","shape":{"vcpus":1,"memory_mib":1024,"disk_mib":20480},"source":"image","created_at":"2026-12-31T02:29:04.181390801Z","added":{"memory_bytes":0,"disk_bytes":0}}',1798684144181390801,NULL,1798684144,NULL,'default',NULL,NULL);
INSERT INTO "templates" VALUES('cc7fee20ef01663b8fed99b7','{"id":"cc7fee20ef01663b8fed99b7","project":"default","snapshot":"cc7fee20ef01663b8fed99b7","shape":{"vcpus":1,"memory_mib":1024,"disk_mib":20480},"source":"image","created_at":"2026-12-31T02:29:04.295118895Z","added":{"memory_bytes":0,"disk_bytes":0}}',1798684144295118895,NULL,1798684144,NULL,'default',NULL,NULL);
INSERT INTO "templates" VALUES('de6efb2f59798c27ee5227f8','{"id":"de6efb2f59798c27ee5227f8","project":"default","snapshot":"de6efb2f59798c27ee5227f8","shape":{"vcpus":1,"memory_mib":1024,"disk_mib":20480},"source":{"sandbox":"8bb785e479311682848ab8a3"},"created_at":"2026-12-31T02:29:06.586410661Z","added":{"memory_bytes":5021696,"disk_bytes":208896},"descent":{"founder":"8bb785e479311682848ab8a3","parent":"8bb785e479311682848ab8a3"},"base":"b22c79421d094ca9666293d6"}',1798684146586410661,'8bb785e479311682848ab8a3',1798684146,NULL,'default',NULL,'8bb785e479311682848ab8a3');
CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    node TEXT NOT NULL,
    used_at BIGINT NOT NULL
);
CREATE INDEX sandboxes_by_expiry ON sandboxes (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX templates_by_use ON templates (used_at);
CREATE INDEX builds_by_age ON builds (created_at);
CREATE INDEX sandboxes_by_age ON sandboxes (project, started_at, id);
CREATE INDEX sandboxes_by_state ON sandboxes (project, is_paused, started_at, id);
CREATE INDEX templates_by_age ON templates (project, created_at, id);
CREATE INDEX snapshots_by_age ON templates (project, created_at, id) WHERE sandbox IS NOT NULL;
CREATE INDEX snapshots_by_sandbox ON templates (project, sandbox, created_at, id) WHERE sandbox IS NOT NULL;
CREATE INDEX templates_by_family ON templates (project, family, created_at, id) WHERE family IS NOT NULL;
CREATE INDEX templates_unfilled ON templates (id) WHERE created_at IS NULL;
CREATE INDEX builds_by_family ON builds (project, family, created_at);
CREATE INDEX builds_under_way ON builds (project, created_at) WHERE NOT has_ended;
CREATE INDEX names_by_template ON names (template);
CREATE INDEX requests_by_age ON requests (received_at);
CREATE INDEX endings_by_age ON endings (project, started_at, id);
CREATE INDEX endings_by_end ON endings (ended_at);
CREATE INDEX sandboxes_by_node ON sandboxes (node) WHERE node IS NOT NULL;
CREATE INDEX templates_staged ON templates (staged_on) WHERE staged_on IS NOT NULL;
CREATE INDEX uploads_by_use ON uploads (used_at);
CREATE INDEX sandboxes_by_founder ON sandboxes (project, founder, started_at, id);
CREATE INDEX endings_by_founder ON endings (project, founder, started_at, id);
CREATE INDEX snapshots_by_founder ON templates (project, founder, created_at, id) WHERE founder IS NOT NULL;
COMMIT;
