-- An exactly-once consumer's claim, for pgbench.
\set number random(1, 1000000000000000)
select weir.claim_message('shop', 'billing', (:number)::bigint::text, '{"total": 30}');
