-- $1 the key, $2 the fingerprint, $3 the ttl in microseconds
-- Returns a row if the claim was won. It waits for any other transaction that holds the key.
insert into weir.transaction_claims as held (key, fingerprint, expires)
values ($1, $2, now() + $3 * interval '1 microsecond')
on conflict (key) do update set fingerprint = excluded.fingerprint, expires = excluded.expires
where held.expires <= now()
returning true
