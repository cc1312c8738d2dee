-- One namespace's devices, or its overrides. Whoever saves or restores them locks this row.
create table weir.collections (
    name text collate "C" primary key,
    -- Tells this database's versions from another's, which say nothing about what Redis lacks.
    origin bigint not null default (random() * 1e15)::bigint,
    -- Rises with every save. The copy in Redis is marked with the version that it holds.
    version bigint not null default 0,
    -- The `run_id` of the Redis server that was last saved from.
    server text not null default '',
    -- The last entry of Redis's journal that was saved. An old snapshot may bring it back.
    saved_until bigint not null default 0
);

create table weir.records (
    collection text collate "C" not null,
    id text collate "C" not null,
    -- JSON, as Redis holds it. Null once removed, so that an old snapshot cannot bring it back.
    value text,
    version bigint not null,
    primary key (collection, id)
);
create index records_by_version on weir.records (collection, version, id);
-- With `fastupdate`, each lookup would read a long list of pending entries.
create index records_by_client on weir.records using gin ((value::jsonb -> 'clients'))
    with (fastupdate = off) where collection like '%/devices';
