-- Ends each claim, and returns the owners whose claims are now done. Keys must be distinct.
-- Each of `states` is 'done', 'released', or 'running' for an outcome that is unknown.
-- A claim that a partition held up can land after its own release and many retries, so 256 releases
-- are remembered.
-- The expiry is set anew, because a claim's own is long enough to outlast any request.
-- The function of this name that takes booleans stays, for replicas of 0.1.0.
create function weir.settle(
    keys bytea[], namespaces text[], owners bytea[], fingerprints bytea[], credentials bytea[],
    deadlines bigint[], ttls bigint[], notes text[], states text[], answers bytea[]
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
        select key, namespace, state, owner, fingerprint, credential, now(),
            now() + case when state = 'released' then greatest(deadline, 600e6) else ttl end
                * interval '1 microsecond',
            case when state = 'released' then array[owner] else '{}' end, note, answer
        from unnest(
            keys, namespaces, owners, fingerprints, credentials, deadlines, ttls, notes, states,
            answers
        ) as asked (key, namespace, owner, fingerprint, credential, deadline, ttl, note, state, answer)
        order by key, namespace collate "C"
        on conflict (key, namespace) do update set
            released = (excluded.released || held.released)[1:256],
            state = case
                when excluded.state <> 'released' then excluded.state
                -- Releasing a recovery leaves the earlier attempt as unknown as it was.
                when held.owner = excluded.owner and held.state = 'running' and not held.recovery
                    then 'released'
                else held.state
            end,
            expires = case
                when excluded.state <> 'released' or held.state = 'released' then excluded.expires
                when held.owner <> excluded.owner or held.state = 'done' then held.expires
                when held.recovery
                    then now() + ttls[array_position(owners, held.owner)] * interval '1 microsecond'
                else excluded.expires
            end,
            deadline = case when excluded.state = 'released' and held.owner <> excluded.owner
                then held.deadline else now() end,
            answer = case when excluded.state = 'released' then held.answer else excluded.answer end,
            -- These change only when an attempt whose claim was lost takes a vacant row.
            owner = case when excluded.state = 'released' then held.owner else excluded.owner end,
            fingerprint = case when excluded.state = 'released'
                then held.fingerprint else excluded.fingerprint end,
            credential = case when excluded.state = 'released'
                then held.credential else excluded.credential end,
            note = case when excluded.state = 'released' or held.owner = excluded.owner
                then held.note else excluded.note end,
            recovery = held.recovery and (excluded.state = 'released' or held.owner = excluded.owner)
        where case
            when excluded.state = 'released' then true
            when held.owner = excluded.owner then held.state = 'running'
            else (held.state = 'released' or held.expires <= now())
                and excluded.owner <> all (held.released)
        end
        returning held.owner, held.state
    )
    select owner from written where state = 'done';
end
$function$;
