-- $1 the key, $2 the namespace, $3 the owner, $4 the new deadline and $5 the ttl, in microseconds
update weir.claims set
    deadline = now() + $4 * interval '1 microsecond',
    expires = greatest(expires, now() + ($4 + $5) * interval '1 microsecond')
where key = $1 and namespace = $2 and owner = $3 and state = 'running' and expires > now()
returning recovery
