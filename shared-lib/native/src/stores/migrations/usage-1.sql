-- What each key has used of a calendar quota, in one period. Times are microseconds since 1970.
create table weir.usage (
    namespace text collate "C" not null,
    limit_name text collate "C" not null,
    ends bigint not null,
    key bytea not null,
    starts bigint not null,
    -- When the next period ends. Until then this is the last one, and is exported.
    next_ends bigint not null,
    -- The names of the key's tags, with spaces between.
    tags text collate "C" not null,
    -- JSON, as bytes, because a value may be one that the database's encoding cannot hold.
    subject bytea not null,
    -- The highest count seen in Redis, and the sum of what the replicas added to it.
    highest bigint not null,
    summed bigint not null,
    max bigint not null,
    primary key (namespace, limit_name, ends, key)
) with (fillfactor = 70);
create index usage_by_age on weir.usage (next_ends);

-- The saves that were applied, so that one whose reply is lost can be sent again.
create table weir.usage_saves (id bigint primary key, at timestamptz not null default now());
