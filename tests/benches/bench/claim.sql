-- One claim to a commit, for pgbench: the plainest statement that would do.
\set number random(1, 1000000000000000)
insert into weir.claims (key, namespace, state, owner, fingerprint, deadline, expires, note)
values (
    sha256(int8send(:number)), 'shop', 'running', '0123456789abcdef',
    '0123456789abcdef0123456789abcdef', now() + interval '1 minute', now() + interval '1 day',
    'message "1000000000" for "billing"'
)
on conflict do nothing;
