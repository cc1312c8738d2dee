create table weir.blooms (
    id integer generated always as identity primary key,
    namespace text not null,
    name text not null,
    kind text not null,
    false_positive_rate double precision not null,
    -- Whether the ids are in a table of Weir's own, loaded from a file.
    is_set boolean not null,
    -- The feed may lack transactions before this one, so an older cursor is worthless.
    horizon xid8 not null default '0',
    next_horizon xid8 not null default '0',
    next_horizon_since timestamptz not null default now(),
    unique (namespace, name)
);

-- Place 1 holds the ids. Changes to the other tables only invalidate cached documents.
create table weir.bloom_tables (
    bloom integer not null references weir.blooms on delete cascade,
    place integer not null,
    table_name text not null,
    column_name text not null,
    primary key (bloom, place)
);

create table weir.feed (
    bloom integer not null,
    xid xid8 not null default pg_current_xact_id(),
    id text not null,
    adds boolean not null
);
create index feed_by_xid on weir.feed (bloom, xid);
-- Without this, pruning fails in a database that publishes all its tables.
alter table weir.feed replica identity full;

-- Null for a column whose equal values may print differently, such as citext or numeric.
create function weir.id_kind(relation regclass, column_name text) returns text
language sql stable
as $function$
    select case
        when base.oid in ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) then 'integer'
        when base.oid = 'uuid'::regtype then 'uuid'
        when base.oid in ('text'::regtype, 'varchar'::regtype) and c.collisdeterministic then 'text'
    end
    from pg_attribute as a
    join pg_type as own on own.oid = a.atttypid
    join pg_type as base on base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
    left join pg_collation as c on c.oid = a.attcollation
    where a.attrelid = relation and a.attname = column_name and not a.attisdropped
$function$;

create function weir.detach(in_namespace text, bloom_name text) returns boolean
language plpgsql
as $function$
declare
    old weir.blooms;
    old_place integer;
begin
    select * into old from weir.blooms where namespace = in_namespace and name = bloom_name;
    for old_place in select place from weir.bloom_tables where bloom = old.id loop
        execute format('drop function if exists weir.feed_%s_%s cascade', old.id, old_place);
    end loop;
    if old.is_set then
        execute format('drop table if exists weir.ids_%s', old.id);
    end if;
    delete from weir.feed where bloom = old.id;
    delete from weir.blooms where id = old.id;
    return found;
end
$function$;

-- With `own_kind`, the ids get a table of Weir's own, or keep the one that they have.
create function weir.attach(
    in_namespace text, bloom_name text, tables text[], columns text[], rate double precision,
    own_kind text
) returns integer
language plpgsql
-- The application's writes queue behind a trigger that waits for its lock.
set lock_timeout = '3s'
as $function$
declare
    bloom_id integer;
    relation regclass;
    old_set weir.blooms;
    bloom_kind text := coalesce(own_kind, weir.id_kind(tables[1]::regclass, columns[1]), 'none');
begin
    select * into old_set from weir.blooms
    where namespace = in_namespace and name = bloom_name and is_set;
    if old_set.kind = own_kind then
        execute format('alter table weir.ids_%s rename to kept_ids', old_set.id);
    elsif old_set.is_set then
        raise exception '% holds the only copy of its % ids; detach it first to drop them',
            bloom_name, old_set.kind;
    end if;
    perform weir.detach(in_namespace, bloom_name);
    insert into weir.blooms (namespace, name, kind, false_positive_rate, is_set)
    values (in_namespace, bloom_name, bloom_kind, rate, own_kind is not null)
    returning id into bloom_id;
    if own_kind is not null then
        execute format(case
            when old_set.is_set then 'alter table weir.kept_ids rename to ids_%s'
            else 'create table weir.ids_%s (id text collate "C" primary key)'
        end, bloom_id);
        tables := format('weir.ids_%s', bloom_id) || tables;
        columns := 'id'::text || columns;
    end if;

    for place in 1..cardinality(tables) loop
        relation := tables[place]::regclass;
        if (own_kind is null or place > 1)
            and weir.id_kind(relation, columns[place]) is distinct from bloom_kind then
            raise exception 'expected % to have a column % of type %', relation,
                quote_ident(columns[place]), case when place = 1 then 'integer, uuid or text'
                else bloom_kind end;
        end if;
        insert into weir.bloom_tables
        select bloom_id, place, format('%s.%I', relnamespace::regnamespace, relname), columns[place]
        from pg_class where oid = relation;

        execute format(
            'create function weir.feed_%s_%s() returns trigger language plpgsql security definer
            set search_path = pg_catalog, pg_temp as %L',
            bloom_id, place, format($body$
                declare
                    old_id text collate "C";
                    new_id text collate "C";
                begin
                    begin
                        old_id := old.%1$I;
                        new_id := new.%1$I;
                    exception when undefined_column then
                        -- The application's write must not fail. Readers see that the column went.
                        return null;
                    end;
                    if old_id is not null then
                        insert into weir.feed (bloom, id, adds) values (%2$s, old_id, false);
                    end if;
                    if new_id is not null and new_id is distinct from old_id then
                        insert into weir.feed (bloom, id, adds) values (%2$s, new_id, %3$L);
                    end if;
                    return null;
                end
            $body$, columns[place], bloom_id, place = 1));
        execute format(
            'create trigger weir_%1$s_%2$s after insert or update or delete on %3$s
            for each row execute function weir.feed_%1$s_%2$s()', bloom_id, place, relation);
        -- ALWAYS, so that it also fires under logical replication.
        execute format('alter table %s enable always trigger weir_%s_%s', relation, bloom_id, place);
    end loop;
    return bloom_id;
end
$function$;

-- Rows can reach a table without firing its trigger: by ATTACH PARTITION, by a rewrite, or while
-- the trigger is off. Each of those changes this signature, as does a crash, a restart, a failover
-- or a copy of the database. `problem` is set while the feed cannot be trusted at all.
create function weir.signature(bloom_id integer, out signature text, out problem text)
language plpgsql stable
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set jit = off
as $function$
begin
    if pg_is_in_recovery() then
        problem := 'the source is a standby';
        return;
    end if;
    with recursive tree (place, table_name, column_name, relation, link) as (
        select place, table_name, column_name, to_regclass(table_name)::oid, ''
        from weir.bloom_tables where bloom = bloom_id
        union all
        select place, table_name, column_name, inhrelid, pg_inherits.xmin::text
        from tree join pg_inherits on inhparent = relation
    )
    select
        encode(sha256(convert_to(concat_ws(' ',
            bloom_id, (select oid from pg_database where datname = current_database()),
            extract(epoch from pg_postmaster_start_time()),
            -- Recovery from one backend's crash shows only here, and may give an xid out again.
            (select extract(epoch from stats_reset) from pg_stat_bgwriter),
            left(pg_walfile_name(pg_current_wal_lsn()), 8),
            (select relfilenode from pg_class where oid = 'weir.feed'::regclass),
            string_agg(
                concat_ws(':', relation, link, c.relfilenode, a.xmin, t.xmin, p.xmin), ' '
                order by place, relation
            )
        ), 'UTF8')), 'hex'),
        case when count(*) = 0 then 'the bloom is not attached' else min(case
            when c.oid is null then format('the table %s is gone', table_name)
            when a.attnum is null then format('%s has no column %I', table_name, column_name)
            when c.relkind not in ('r', 'p') or c.relpersistence <> 'p'
                then format('%s is not a plain, logged table', relation::regclass)
            when t.tgenabled is distinct from 'A'
                then format('the trigger on %s is missing or not ENABLE ALWAYS', relation::regclass)
        end) end
    into signature, problem
    from tree
    left join pg_class as c on c.oid = relation
    left join pg_attribute as a on a.attrelid = relation and a.attname = column_name::name
    left join pg_trigger as t
        on t.tgrelid = relation and t.tgname = format('weir_%s_%s', bloom_id, place)::name
    left join pg_proc as p on p.oid = t.tgfoid;
end
$function$;

-- What is new since a cursor, which is a snapshot. The function is STABLE, so all of it sees the
-- one snapshot that it returns as the next cursor, and no out-of-order commit is missed.
create function weir.read_feed(bloom_id integer, since pg_snapshot, expected_signature text)
returns table (what text, value text)
language plpgsql stable
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_bitmapscan = off
set jit = off
as $function$
declare
    state record := weir.signature(bloom_id);
    reason text := case
        when state.problem is not null then state.problem
        when state.signature <> expected_signature then 'the table or the server has changed'
        when pg_snapshot_xmin(since) < (select horizon from weir.blooms where id = bloom_id)
            then 'the feed was pruned past this cursor'
    end;
begin
    if reason is not null then
        return query values ('stale', reason);
        return;
    end if;
    return query
        select case when adds then 'added' else 'changed' end, id from (
            select * from weir.feed where bloom = bloom_id and xid >= pg_snapshot_xmax(since)
            union all
            select * from weir.feed
            where bloom = bloom_id and xid = any (array(select pg_snapshot_xip(since)))
        ) as new;
    return query values ('cursor', pg_current_snapshot()::text);
end
$function$;

-- Which of these ids the table holds. Row security would hide rows, so it is an error here.
create function weir.existing_ids(bloom_id integer, ids text[]) returns setof text
language plpgsql
set row_security = off
set lock_timeout = '20ms'
as $function$
begin
    -- With no index, all are taken to exist: each freshness check would wait behind a scan.
    if not exists (
        select from weir.bloom_tables
        join pg_index on indrelid = table_name::regclass and indisvalid and indpred is null
        join pg_attribute on attrelid = indrelid and attnum = indkey[0] and attname = column_name
        where bloom = bloom_id and place = 1
    ) then
        return query select unnest(ids);
        return;
    end if;
    return query execute (
        select format(
            'select %1$I::text from %2$s where %1$I = any ($1::%3$s[])', column_name, table_name,
            case when is_set then 'text' when kind = 'integer' then 'bigint' else kind end
        )
        from weir.blooms join weir.bloom_tables on bloom = id and place = 1
        where id = bloom_id
    ) using ids;
end
$function$;

-- Deletes a bounded number of rows that are behind the horizon, and says how many.
create function weir.prune_feed(bloom_id integer, retention interval, most integer) returns bigint
language sql
as $function$
    update weir.blooms set
        horizon = next_horizon,
        next_horizon = pg_snapshot_xmin(pg_current_snapshot()),
        next_horizon_since = now()
    where id = bloom_id and next_horizon_since <= now() - retention;

    with gone as (
        delete from weir.feed where ctid = any (array(
            select ctid from weir.feed
            where bloom = bloom_id and xid < (select horizon from weir.blooms where id = bloom_id)
            limit most for update skip locked
        ))
        returning 1
    )
    select count(*) from gone;
$function$;
