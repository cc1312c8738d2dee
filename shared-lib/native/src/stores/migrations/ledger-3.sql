-- One part of a digest: its length in four bytes, the lowest first, and then its UTF-8.
create function weir.digest_part(part text) returns bytea
language sql stable strict parallel safe
as $function$
    select substr(size, 4, 1) || substr(size, 3, 1) || substr(size, 2, 1) || substr(size, 1, 1) || bytes
    from convert_to(part, 'UTF8') as bytes, int4send(length(bytes)) as size
$function$;

-- Claims a message inside the caller's transaction, and returns 'first', 'duplicate' or
-- 'other_payload'. It waits for any other transaction that holds the same message.
-- The Rust library gives `fingerprint` in place of `payload`. The two kinds differ in length, and
-- one is never compared with the other.
create function weir.claim_message(
    namespace text, consumer text, id text, payload jsonb default null,
    ttl interval default '24 hours', fingerprint bytea default null
) returns text
language plpgsql
as $function$
declare
    own_key bytea := sha256(
        weir.digest_part('message') || weir.digest_part(namespace) || weir.digest_part(consumer)
        || weir.digest_part(id)
    );
    -- Without the zeros that end a fraction, so that 30.0 is 30. Strings are matched only to be kept.
    canonical text := regexp_replace(
        payload::text, E'("(?:[^"\\\\]|\\\\.)*")|(?:[.]0+|([.][0-9]*[1-9])0+)(?![0-9])', E'\\1\\2', 'g'
    );
    own_fingerprint bytea := coalesce(fingerprint, 'j'::bytea || sha256(convert_to(canonical, 'UTF8')), '');
    first_fingerprint bytea;
begin
    if own_key is null or id = '' or (ttl > '0') is not true then
        raise 'weir.claim_message: expected a namespace, a consumer, a message id and a positive ttl'
            using errcode = 'invalid_parameter_value';
    end if;

    insert into weir.transaction_claims as held (key, fingerprint, expires)
    values (own_key, own_fingerprint, now() + ttl)
    on conflict (key) do update set fingerprint = excluded.fingerprint, expires = excluded.expires
    where held.expires <= now();
    if found then
        return 'first';
    end if;

    select held.fingerprint into first_fingerprint
    from weir.transaction_claims as held where held.key = own_key;
    return case
        when length(first_fingerprint) = length(own_fingerprint) and first_fingerprint <> own_fingerprint
            then 'other_payload'
        else 'duplicate'
    end;
end
$function$;
