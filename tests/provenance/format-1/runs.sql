BEGIN TRANSACTION;
CREATE TABLE outcomes (
    task BLOB NOT NULL,
    run INTEGER NOT NULL,
    until INTEGER,
    outcome TEXT NOT NULL,
    result INTEGER,
    error BLOB NOT NULL,
    PRIMARY KEY (task, run)
) WITHOUT ROWID;
INSERT INTO "outcomes" VALUES(X'6275696C642F666967757265',1,NULL,'executed',4,X'');
INSERT INTO "outcomes" VALUES(X'737465616479',1,NULL,'executed',1,X'');
INSERT INTO "outcomes" VALUES(X'747261696E',1,NULL,'executed',2,X'');
INSERT INTO "outcomes" VALUES(X'747261696E5B276C6F7373275D',1,NULL,'executed',3,X'');
CREATE TABLE outputs (
    result INTEGER NOT NULL,
    path BLOB NOT NULL,
    state BLOB NOT NULL,
    PRIMARY KEY (result, path)
) WITHOUT ROWID;
INSERT INTO "outputs" VALUES(4,X'6275696C642F666967757265',X'62396131613331383364643335306630653839366430663462353963383765376264613862316564336131616637366166633836633163623866376362626465');
CREATE TABLE pins (name TEXT PRIMARY KEY, run INTEGER NOT NULL, token TEXT NOT NULL);
CREATE TABLE results (
    number INTEGER PRIMARY KEY,
    task BLOB NOT NULL,
    identity BLOB NOT NULL,  -- A digest of its key, what it read and what it made.
    first_run INTEGER NOT NULL,  -- The first run here that had it. The origin may lie elsewhere.
    origin_run TEXT NOT NULL,
    host TEXT NOT NULL,
    time TEXT NOT NULL,
    seconds REAL NOT NULL,
    git_commit TEXT,
    key TEXT NOT NULL,
    hidden INTEGER NOT NULL,
    details TEXT NOT NULL,  -- A JSON list of the fields of `Details` in model.py.
    value_blob TEXT,
    value_size INTEGER,
    value_data BLOB,  -- The stored bytes, if they are few.
    unsigned INTEGER NOT NULL,
    UNIQUE (task, identity)
);
INSERT INTO "results" VALUES(1,X'737465616479',X'9FA3C294858D0329F77C5C3FEBD4EEAC',1,'20270104-175034-fa0f74','laptop','2027-01-04T17:50:35Z',0.013,NULL,'647f1ab32dc7eac7e8b67cdb8576131f43fc7301ca99197121393ecf83ad88cd',0,'[{}, {}, [], "", null, "", false]','448c774b38c413388f4f918b1e5da12fb0318895a94bb4aa53dcf4fc8ba48caa',35,X'454E53554556414C014409000000000000000000000000000000690600000000000000',0);
INSERT INTO "results" VALUES(2,X'747261696E',X'111B81BC3AA9DBA4FC668DDF63A3FD23',1,'20270104-175034-fa0f74','laptop','2027-01-04T17:50:35Z',0.007,NULL,'a64c82477d9783ac63d1135160e13e218ad11ff7e192007decfa77e5e693afcc',0,'[{"rate": 1}, {}, [], "", null, "", false]','d0f0cf7da55f6bccbe8edffef6ca9914132c68bf6962884d8e0b7683f7058545',51,X'454E53554556414C0144190000000000000000000000000000007B02000000000000007304006C6F7373690200000000000000',0);
INSERT INTO "results" VALUES(3,X'747261696E5B276C6F7373275D',X'81F7859F44B558A84B4C0D4C7D29A8DE',1,'20270104-175034-fa0f74','laptop','2027-01-04T17:50:35Z',0.004,NULL,'cb1562c0d0693871382eb103a70dabbe4e94076214c7a7fcffe2aee7adc8f583',1,'[{"whole": "<train>", "key": "loss"}, {}, ["train"], "", null, "", false]','1103599decce563f9117faba438159a3a5a02df30b64afca686edc59eda38b61',35,X'454E53554556414C014409000000000000000000000000000000690200000000000000',0);
INSERT INTO "results" VALUES(4,X'6275696C642F666967757265',X'0E3DE9D5A0AB240E91724DA8055AF5A4',1,'20270104-175034-fa0f74','laptop','2027-01-04T17:50:35Z',0.019,NULL,'987d13021bffd994a4609410126e9c2c5cdfabadeefe228a17daedfc3953cd55',0,'[{"loss": "<train[''loss'']>", "to": "build/figure"}, {}, ["train[''loss'']"], "", "build/figure", "echo {loss} > {to}", false]',NULL,NULL,NULL,0);
CREATE TABLE runs (
    id TEXT NOT NULL UNIQUE,
    time TEXT NOT NULL,
    host TEXT NOT NULL,
    git_commit TEXT,
    params TEXT NOT NULL,  -- JSON, as are targets and counts.
    targets TEXT NOT NULL,
    status TEXT NOT NULL,
    seconds REAL NOT NULL,
    counts TEXT NOT NULL,
    code TEXT NOT NULL,
    tasks TEXT NOT NULL,
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    expired INTEGER NOT NULL DEFAULT 0  -- The row stays only for the results that name it.
);
INSERT INTO "runs" VALUES('20270104-175034-fa0f74','2027-01-04T17:50:35Z','laptop',NULL,'{"rate": 1}','[]','ok',0.183,'{"executed": 3}','bc2e5a5bff857912decd864914303dff0aa80415c606b8631d7bdfad44d2d268','f6ca85bcd59089a2965bf5f97ec189cbb953f89149b85c6f8ca0b34ca364f8b1',1,0);
CREATE TABLE sources (result INTEGER NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (result, digest)) WITHOUT ROWID;
CREATE INDEX outcomes_by_run ON outcomes (run);
CREATE INDEX outputs_by_state ON outputs (state);
CREATE INDEX outputs_by_path ON outputs (path);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',1);
COMMIT;
PRAGMA user_version = 1;
