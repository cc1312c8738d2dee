-- $1 the maximum number of rows to delete
delete from {table}
where ctid = any (array(
    select ctid from {table} where expires <= now() order by expires limit $1 for update skip locked
))
returning true
