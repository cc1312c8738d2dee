select (
    select answer from weir.claims as held
    where held.key = asked.key and held.namespace = asked.namespace collate "C"
        and held.owner = asked.owner
)
from unnest($1, $2, $3) with ordinality as asked (key, namespace, owner, place)
order by place
