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

-- The signature is that of feed-1, so saved blooms stay good. `problem` is also set for a column
-- whose values the trigger does not see as a query does.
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
            when t.tgenabled is distinct from 'A'
                then format('the trigger on %s is missing or not ENABLE ALWAYS', relation::regclass)
        end) end
    into signature, problem
    from tree
    join weir.blooms as b on b.id = bloom_id
    left join pg_class as c on c.oid = relation
    left join pg_attribute as a on a.attrelid = relation and a.attname = column_name::name
    left join pg_trigger as t
        on t.tgrelid = relation and t.tgname = format('weir_%s_%s', bloom_id, place)::name
    left join pg_proc as p on p.oid = t.tgfoid;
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
    refusal text;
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
                    exception
                        -- The application's write must not fail. Readers see that the column went.
                        when undefined_column then return null;
                        -- A session keeps its plan of the lines above when the column's type changes.
                        when datatype_mismatch then
                            execute %4$L into old_id, new_id using old, new;
                    end;
                    if old_id is not null then
                        insert into weir.feed (bloom, id, adds) values (%2$s, old_id, false);
                    end if;
                    if new_id is not null and new_id is distinct from old_id then
                        insert into weir.feed (bloom, id, adds) values (%2$s, new_id, %3$L);
                    end if;
                    return null;
                end
            $body$, columns[place], bloom_id, place = 1,
                format('select ($1).%1$I, ($2).%1$I', columns[place])));
        execute format(
            'create trigger weir_%1$s_%2$s after insert or update or delete on %3$s
            for each row execute function weir.feed_%1$s_%2$s()', bloom_id, place, relation);
        -- ALWAYS, so that it also fires under logical replication.
        execute format('alter table %s enable always trigger weir_%s_%s', relation, bloom_id, place);
    end loop;
    refusal := (weir.signature(bloom_id)).problem;
    if refusal is not null then
        raise exception 'cannot attach %: %', bloom_name, refusal;
    end if;
    return bloom_id;
end
$function$;
