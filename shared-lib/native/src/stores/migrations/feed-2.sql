-- This changes no table: that would wait for the application's open transactions, need new grants,
-- and halt a subscriber. So a row of weir.feed that holds many ids is marked by a negative `bloom`,
-- and its `id` is an array as text.

-- Null for a column whose equal values may print differently, such as citext or numeric.
-- It is PL/pgSQL, which keeps its plan, because each feed read calls it.
create or replace function weir.id_kind(relation regclass, column_name text) returns text
language plpgsql stable
as $function$
begin
    return (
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
    );
end
$function$;

-- A failover or a restore shows in the server's start time. The WAL's timeline would add nothing, and
-- Aurora refuses to tell it. `problem` is also set for a column whose values the trigger does not
-- see as a query does.
create or replace function weir.signature(bloom_id integer, out signature text, out problem text)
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
    with recursive tree (place, table_name, column_name, relation, link, path) as (
        select place, table_name, column_name, relation, '', array[relation]
        from weir.bloom_tables, cast(to_regclass(table_name) as oid) as relation
        where bloom = bloom_id
        union all
        select place, table_name, column_name, inhrelid, pg_inherits.xmin::text, path || inhrelid
        from tree join pg_inherits on inhparent = relation
    )
    select
        encode(sha256(convert_to(concat_ws(' ',
            bloom_id, (select oid from pg_database where datname = current_database()),
            extract(epoch from pg_postmaster_start_time()),
            -- Recovery from one backend's crash shows only here, and may give an xid out again.
            (select extract(epoch from stats_reset) from pg_stat_bgwriter),
            (select relfilenode from pg_class where oid = 'weir.feed'::regclass),
            string_agg(
                concat_ws(':', relation, link, c.relfilenode, a.xmin, t.xmin, p.xmin, s.xmins), ' '
                order by place, relation
            )
        ), 'UTF8')), 'hex'),
        case when count(*) = 0 then 'the bloom is not attached' else min(case
            when c.oid is null then format('the table %s is gone', table_name)
            when a.attnum is null then format('%s has no column %I', table_name, column_name)
            when c.relkind not in ('r', 'p') or c.relpersistence <> 'p'
                then format('%s is not a plain, logged table', relation::regclass)
            when a.attgenerated = 'v' then format(
                'the column %I of %s is a virtual generated column, whose value no trigger can '
                'see; make it STORED', column_name, relation::regclass
            )
            when link = '' and (place > 1 or not b.is_set)
                and weir.id_kind(relation, column_name) is distinct from b.kind
                then format('%s.%I is no longer of type %s', table_name, column_name, b.kind)
            when t.oid is null and link <> '' and not c.relispartition then format(
                '%s inherits from %s, whose trigger does not see its rows',
                relation::regclass, table_name
            )
            when t.tgenabled = 'A' then null
            when t.tgenabled is distinct from 'R' or s.enabled < 3 * cardinality(path) then format(
                'a trigger on %s is missing or not ENABLE ALWAYS; attach the bloom again',
                relation::regclass
            )
            when exists (select from pg_inherits where inhrelid = path[1]) then format(
                '%s has gained a parent, whose writes its triggers do not see; attach the bloom again',
                table_name
            )
        end) end
    into signature, problem
    from tree
    join weir.blooms as b on b.id = bloom_id
    left join pg_class as c on c.oid = relation
    left join pg_attribute as a on a.attrelid = relation and a.attname = column_name::name
    left join pg_trigger as t
        on t.tgrelid = relation and t.tgname = format('weir_%s_%s', bloom_id, place)::name
    left join pg_proc as p on p.oid = t.tgfoid
    -- A statement fires the triggers of the table that it names, which may be any on the path.
    cross join lateral (
        select string_agg(xmin::text, ',' order by oid) as xmins, count(*) as enabled
        from pg_trigger
        where tgrelid = any (path) and tgfoid = t.tgfoid and tgenabled in ('O', 'A')
            and coalesce(tgoldtable, tgnewtable) is not null
    ) as s;
end
$function$;

-- The transactions that have ended since a snapshot, as ranges. The ranges leave out those that are
-- still open, so that no scan of the feed steps through their rows.
create function weir.ended_since(since pg_snapshot) returns table (low xid8, high xid8)
language sql stable
as $function$
    select xid, xid from pg_snapshot_xip(since) as xid
    where pg_visible_in_snapshot(xid, pg_current_snapshot())
    union all
    select low::text::xid8, high::text::xid8 from (
        select lag(edge + 1, 1, pg_snapshot_xmax(since)::text::bigint) over (order by edge), edge - 1
        from (
            select xid::text::bigint from pg_snapshot_xip(pg_current_snapshot()) as xid
            where xid >= pg_snapshot_xmax(since)
            union all
            select pg_snapshot_xmax(pg_current_snapshot())::text::bigint
        ) as edges (edge)
    ) as gaps (low, high)
    where low <= high
$function$;

-- What is new since a cursor, which is a snapshot. The function is STABLE, so all of it sees the
-- one snapshot that it returns as the next cursor, and no out-of-order commit is missed.
create or replace function weir.read_feed(
    bloom_id integer, since pg_snapshot, expected_signature text
) returns table (what text, value text)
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
    -- OFFSET keeps the range in the index scan, whatever the table's statistics say.
    return query
        select case when adds then 'added' else 'changed' end,
            unnest(case when bloom < 0 then id::text[] else array[id] end)
        from weir.ended_since(since), lateral (
            select * from weir.feed
            where bloom in (bloom_id, -bloom_id) and xid between low and high offset 0
        ) as new;
    return query values ('cursor', pg_current_snapshot()::text);
end
$function$;

-- The blooms whose feeds hold nothing new since a snapshot, with their signatures.
create function weir.quiet_blooms(since pg_snapshot) returns table (bloom_id integer, signature text)
language plpgsql stable
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_bitmapscan = off
set jit = off
as $function$
begin
    return query
        with ended as materialized (select * from weir.ended_since(since))
        select b.id, state.signature from weir.blooms as b, weir.signature(b.id) as state
        where state.problem is null and b.horizon <= pg_snapshot_xmin(since) and not exists (
            select from ended, lateral (
                select from weir.feed
                where bloom in (b.id, -b.id) and xid between low and high limit 1
            ) as new
        );
end
$function$;

-- Deletes a bounded number of rows that are behind the horizon, and says how many.
create or replace function weir.prune_feed(bloom_id integer, retention interval, most integer)
returns bigint
language sql
as $function$
    -- A dump from another server brings that server's transaction ids, which may lie in the future.
    update weir.blooms set
        horizon = least(horizon, pg_snapshot_xmin(pg_current_snapshot())),
        next_horizon = pg_snapshot_xmin(pg_current_snapshot())
    where id = bloom_id and next_horizon > pg_snapshot_xmax(pg_current_snapshot());

    update weir.blooms set
        horizon = next_horizon,
        next_horizon = pg_snapshot_xmin(pg_current_snapshot()),
        next_horizon_since = now()
    where id = bloom_id and next_horizon_since <= now() - retention;

    with gone as (
        delete from weir.feed where ctid = any (array(
            select ctid from weir.feed
            where bloom in (bloom_id, -bloom_id)
                and xid < (select horizon from weir.blooms where id = bloom_id)
            limit most for update skip locked
        ))
        returning 1
    )
    select count(*) from gone;
$function$;

-- The name ends up in SQL that the owner runs, and the service's role may write it, so it is checked.
create function weir.set_table(bloom_id integer) returns text
language sql stable
as $function$
    select table_name from weir.bloom_tables
    where bloom = bloom_id and place = 1 and table_name ~ '^weir[.]ids_[0-9]+$'
$function$;

create or replace function weir.detach(in_namespace text, bloom_name text) returns boolean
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
        execute format('drop table if exists %s', weir.set_table(old.id));
    end if;
    delete from weir.feed where bloom in (old.id, -old.id);
    delete from weir.blooms where id = old.id;
    return found;
end
$function$;

-- The body of the function that all of one table's triggers call. `adds` is false for a table that
-- is only watched.
create function weir.trigger_body(bloom_id integer, column_name text, adds boolean) returns text
language sql immutable
as $function$
    select format($body$
        #variable_conflict use_variable
        declare
            -- New ids are unbounded, so they are split, into rows too small to be compressed.
            ids_per_row constant integer := 50;
            -- A reader that sees this many changes drops every document, so it needs no more.
            max_changes constant integer := 20001;
            old_ids text[] collate "C" := '{}';
            new_ids text[] collate "C" := '{}';
        begin
            -- Nothing is written in this block, so it uses up no subtransaction id.
            begin
                if tg_level = 'ROW' then
                    old_ids := array_remove(array[old.%1$I::text], null);
                    new_ids := array_remove(array[new.%1$I::text], null);
                else
                    if tg_op <> 'INSERT' then
                        old_ids := array(select r.%1$I::text from old_rows as r
                            where r.%1$I is not null limit ids_per_row + 1);
                    end if;
                    if tg_op <> 'DELETE' then
                        new_ids := array(select r.%1$I::text from new_rows as r
                            where r.%1$I is not null limit ids_per_row + 1);
                    end if;
                end if;
            exception
                -- The application's write must not fail. Readers see that the column went.
                when undefined_column then return null;
                -- A session keeps its plan for a row's field when the column's type changes.
                when datatype_mismatch then
                    execute %4$L into old_ids, new_ids using old, new;
            end;

            if cardinality(old_ids) > ids_per_row then
                insert into weir.feed (bloom, id, adds) values (-%2$s, array(
                    select r.%1$I from old_rows as r where r.%1$I is not null limit max_changes
                )::text, false);
            elsif old_ids <> '{}' then
                insert into weir.feed (bloom, id, adds) values (-%2$s, old_ids::text, false);
            end if;

            if cardinality(new_ids) > ids_per_row then
                insert into weir.feed (bloom, id, adds)
                select -%2$s, array_agg(id)::text, %3$L from (
                    select r.%1$I, row_number() over () / ids_per_row from new_rows as r
                    where r.%1$I is not null limit case when not %3$L then max_changes end
                ) as numbered (id, part)
                group by part;
            elsif not new_ids <@ old_ids then
                insert into weir.feed (bloom, id, adds) values (-%2$s, new_ids::text, %3$L);
            end if;
            return null;
        end
    $body$, column_name, bloom_id, adds, format(
        'select array_remove(array[($1).%1$I::text], null), array_remove(array[($2).%1$I::text], null)',
        column_name
    ))
$function$;

-- Statement triggers are the cheap ones, but they miss logical replication, a partition that is made
-- later, and writes through a parent table. A row trigger covers those.
-- They also miss a generated column in a partition whose columns are laid out unlike its parent's.
create function weir.add_triggers(bloom_id integer, place integer, relation regclass, column_name text)
returns void
language plpgsql
as $function$
declare
    name text := format('weir_%s_%s', bloom_id, place);
    handler text := format('weir.feed_%s_%s()', bloom_id, place);
    member pg_class;
    event text;
    transition_tables text;
begin
    -- A session keeps the plans of its first statement, so the settings make them suit any size.
    execute format(
        'create function %s returns trigger language plpgsql security definer
        set search_path = pg_catalog, pg_temp set jit = off set enable_hashagg = off
        set plan_cache_mode = force_generic_plan as %L',
        handler, weir.trigger_body(bloom_id, column_name, place = 1));
    execute format(
        'create trigger %s after insert or update or delete on %s for each row execute function %s',
        name, relation, handler);
    execute format('alter table %s enable always trigger %s', relation, name);
    if exists (select from pg_inherits where inhrelid = relation) or exists (
        select from pg_partition_tree(relation) join pg_attribute on attrelid = relid
        where attname = column_name::name and attgenerated <> ''
    ) then
        return;
    end if;

    for member in
        select * from pg_class
        where oid in (select relation union select relid from pg_partition_tree(relation))
            and relkind in ('r', 'p')
    loop
        for event, transition_tables in values
            ('insert', 'new table as new_rows'),
            ('update', 'old table as old_rows new table as new_rows'),
            ('delete', 'old table as old_rows')
        loop
            execute format(
                'create trigger %1$s_%2$s after %2$s on %3$s referencing %4$s
                for each statement execute function %5$s',
                name, event, member.oid::regclass, transition_tables, handler);
        end loop;
        -- A partitioned table's row trigger stays ALWAYS, because new partitions copy it.
        if member.relkind = 'r' then
            execute format('alter table %s enable replica trigger %s', member.oid::regclass, name);
        end if;
    end loop;
end
$function$;

-- With `own_kind`, the ids get a table of Weir's own, or keep the one that they have.
-- A bloom that has a `problem` is refused, and any that it would replace stays.
create or replace function weir.attach(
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
    set_table text;
    refusal text;
    bloom_kind text := coalesce(own_kind, weir.id_kind(tables[1]::regclass, columns[1]), 'none');
begin
    select * into old_set from weir.blooms
    where namespace = in_namespace and name = bloom_name and is_set;
    if old_set.kind = own_kind then
        -- The table keeps its name, which a subscriber may know it by. This spares it from `detach`.
        set_table := weir.set_table(old_set.id);
        update weir.blooms set is_set = false where id = old_set.id;
    elsif old_set.is_set then
        raise exception '% holds the only copy of its % ids; detach it first to drop them',
            bloom_name, old_set.kind;
    end if;
    perform weir.detach(in_namespace, bloom_name);
    insert into weir.blooms (namespace, name, kind, false_positive_rate, is_set)
    values (in_namespace, bloom_name, bloom_kind, rate, own_kind is not null)
    returning id into bloom_id;
    if own_kind is not null then
        if set_table is null then
            set_table := format('weir.ids_%s', bloom_id);
            execute format('create table %s (id text collate "C" primary key)', set_table);
        end if;
        tables := set_table || tables;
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

        perform weir.add_triggers(bloom_id, place, relation, columns[place]);
    end loop;
    refusal := (weir.signature(bloom_id)).problem;
    if refusal is not null then
        raise exception 'cannot attach %: %', bloom_name, refusal;
    end if;
    return bloom_id;
end
$function$;
