-- $1 the namespace, $2 a state or null for all, $3 the maximum number of rows
select {ENTRY}
from weir.claims
where namespace = $1 and expires > now() and state <> 'released' and coalesce(
    $2 = case when state = 'running' and deadline <= now() then 'unknown' else state end,
    true
)
order by claimed desc
limit $3
