-- What the feed's triggers cost, in CPU time of the backend. It needs a superuser, an empty database
-- on Linux, and `weir` on the PATH: psql -X -q -f tests/benches/trigger.sql URL
\set ON_ERROR_STOP on
\set attach `weir bloom attach cost --namespace bench --table guarded --print-sql`
\if :{?rows} \else \set rows 200000 \endif
\if :{?width} \else \set width 5 \endif

create table plain (id bigint primary key, title text);
create table guarded (like plain including all);
alter table plain set (autovacuum_enabled = off);
alter table guarded set (autovacuum_enabled = off);
:attach

create table samples (statement text, relation text, microseconds numeric);

-- The kernel brings this count up to date when the process sleeps.
create function cpu_ns() returns bigint language sql as $$
    select pg_sleep(0.001);
    select split_part(pg_read_file('/proc/self/schedstat'), ' ', 1)::bigint;
$$;

create procedure measure(total integer, title text) language plpgsql as $$
declare
    relation text;
    step record;
    began bigint;
begin
    for round in 1..5 loop
        foreach relation in array '{plain,guarded}'::text[] loop
            for step in values
                ('bulk INSERT', total, 'insert into %s select n, %3$L from generate_series(1, %2$s) as n'),
                ('bulk UPDATE', total, 'update %s set title = %3$L'),
                ('bulk DELETE', total, 'delete from %s'),
                ('one-row INSERT', 5000, 'do $do$ begin for n in 1..5000 loop
                    insert into %s values (-n, %3$L); end loop; end $do$')
            loop
                began := cpu_ns();
                execute format(step.column3, relation, total, title);
                commit;
                insert into samples values (step.column1, relation, (cpu_ns() - began) / 1e3 / step.column2);
                -- Each statement starts on a table with no dead rows.
                if step.column1 = 'bulk UPDATE' then
                    execute format(
                        'truncate %1$s; insert into %1$s select n, %3$L from generate_series(1, %2$s) as n',
                        relation, total, title);
                    commit;
                end if;
            end loop;
            execute format('truncate %s, weir.feed', relation);
            commit;
        end loop;
    end loop;
end $$;
call measure(:rows, repeat('x', :width));

select statement, round(plain, 2) as "plain, µs a row", round(guarded, 2) as guarded, round(guarded / plain, 1) as times
from (
    select statement,
        percentile_disc(0.5) within group (order by microseconds) filter (where relation = 'plain') as plain,
        percentile_disc(0.5) within group (order by microseconds) filter (where relation = 'guarded') as guarded
    from samples group by statement
) as medians order by statement;
