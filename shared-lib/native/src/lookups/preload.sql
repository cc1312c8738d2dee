-- $1 the bloom, $2 its table, $3 its column
select
    signature,
    problem,
    pg_current_snapshot()::text as cursor,
    quote_ident($3) as quoted,
    (select reltuples::bigint from pg_class where oid = $2::regclass and reltuples > 0) as estimate
from weir.signature($1)
