create table weir.claims (
    key bytea not null,
    namespace text collate "C" not null,
    -- A running claim whose deadline has passed is what Weir calls unknown.
    state text not null check (state in ('running', 'done', 'released')),
    owner bytea not null,
    fingerprint bytea not null,
    credential bytea,
    claimed timestamptz not null default now(),
    deadline timestamptz not null,
    expires timestamptz not null,
    -- Whether an earlier attempt may have run.
    recovery boolean not null default false,
    -- Owners who gave up. A release can overtake its own claim, which must then lose.
    released bytea[] not null default '{}',
    note text not null,
    answer bytea,
    primary key (key, namespace)
);
create index claims_by_expiry on weir.claims (expires);

-- Claims made inside a consumer's transaction stay locked until it ends. In the table above they
-- would stall a whole batch.
create table weir.transaction_claims (
    key bytea primary key,
    fingerprint bytea not null,
    expires timestamptz not null
);
create index transaction_claims_by_expiry on weir.transaction_claims (expires);

-- Tries each claim, and returns what then stands under each key, or one row of nulls if all were
-- won afresh. Keys must be distinct.
-- Every writer takes rows in key order, so replicas cannot deadlock.
create function weir.claim(
    keys bytea[], namespaces text[], owners bytea[], fingerprints bytea[], credentials bytea[],
    deadlines bigint[], ttls bigint[], notes text[], recovering_owners bytea[]
) returns setof weir.claims
language plpgsql
set lock_timeout = '2s'
set enable_seqscan = off
set plan_cache_mode = force_generic_plan
set jit = off
as $function$
declare
    won_afresh integer;
begin
    -- A claim that a crash could undo is no claim.
    if current_setting('synchronous_commit') = 'off' then
        perform set_config('synchronous_commit', 'on', true);
    end if;

    with written as (
        insert into weir.claims as held
            (key, namespace, state, owner, fingerprint, credential, deadline, expires, note)
        select key, namespace, 'running', owner, fingerprint, credential,
            now() + deadline * interval '1 microsecond',
            now() + (deadline + ttl) * interval '1 microsecond',
            note
        from unnest(keys, namespaces, owners, fingerprints, credentials, deadlines, ttls, notes)
            as asked (key, namespace, owner, fingerprint, credential, deadline, ttl, note)
        order by key, namespace collate "C"
        on conflict (key, namespace) do update set
            state = 'running', owner = excluded.owner, fingerprint = excluded.fingerprint,
            credential = excluded.credential, claimed = now(), deadline = excluded.deadline,
            expires = excluded.expires, note = excluded.note, answer = null,
            recovery = held.state = 'running' and held.expires > now()
        where excluded.owner <> all (held.released) and (
            held.state = 'released'
            or held.expires <= now()
            or held.state = 'running' and held.deadline <= now()
                and excluded.owner = any (recovering_owners)
                and held.fingerprint = excluded.fingerprint
                and held.credential is not distinct from excluded.credential
        )
        returning held.recovery
    )
    select count(*) into won_afresh from written where not recovery;

    if won_afresh = cardinality(keys) then
        return next null;
    else
        -- A second statement, because the first cannot see rows committed after it began.
        return query
            select held.* from unnest(keys, namespaces) as asked (key, namespace)
            join weir.claims as held
                on held.key = asked.key and held.namespace = asked.namespace collate "C";
    end if;
end
$function$;

-- Completes or releases each claim, and returns the owners whose claims are now done.
-- Keys must be distinct.
create function weir.settle(
    keys bytea[], namespaces text[], owners bytea[], fingerprints bytea[], credentials bytea[],
    deadlines bigint[], ttls bigint[], notes text[], completed boolean[], answers bytea[]
) returns setof bytea
language plpgsql
set lock_timeout = '2s'
set plan_cache_mode = force_generic_plan
as $function$
begin
    return query with written as (
        insert into weir.claims as held (
            key, namespace, state, owner, fingerprint, credential, deadline, expires, released,
            note, answer
        )
        select key, namespace, case when done then 'done' else 'released' end, owner, fingerprint,
            credential, now(),
            now() + case when done then ttl else greatest(deadline, 600e6) end
                * interval '1 microsecond',
            case when done then '{}' else array[owner] end, note, answer
        from unnest(
            keys, namespaces, owners, fingerprints, credentials, deadlines, ttls, notes, completed,
            answers
        ) as asked (key, namespace, owner, fingerprint, credential, deadline, ttl, note, done, answer)
        order by key, namespace collate "C"
        on conflict (key, namespace) do update set
            released = (excluded.released || held.released)[1:8],
            state = case
                when held.owner <> excluded.owner or held.state <> 'running' then held.state
                -- Releasing a recovery leaves the earlier attempt as unknown as it was.
                when excluded.state = 'released' and held.recovery then 'running'
                else excluded.state
            end,
            deadline = case when held.owner = excluded.owner then now() else held.deadline end,
            expires = case when excluded.state = 'done' then excluded.expires else held.expires end,
            answer = coalesce(excluded.answer, held.answer)
        where excluded.state = 'released' or held.owner = excluded.owner and held.state = 'running'
        returning held.owner, held.state
    )
    select owner from written where state = 'done';
end
$function$;
