if current_setting('weir.allow_published', true) is distinct from 'on' then
    declare
        publication name := (
            select min(pubname::text) from pg_publication as p
            where puballtables or exists (
                select from pg_publication_namespace
                where pnpubid = p.oid and pnnspid = to_regnamespace('weir')
            )
        );
    begin
        if publication is not null then
            raise exception 'the publication % would include Weir''s new tables, and its subscribers '
                'would halt for lack of them; use another database, publish only the application''s '
                'schemas, or add allow_published=true to the URL and make the tables on each subscriber',
                quote_ident(publication)
                using hint = 'To run this as SQL, first SET weir.allow_published = on.';
        end if;
    end;
end if;
