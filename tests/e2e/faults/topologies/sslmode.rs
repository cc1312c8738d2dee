//! The modes that verify nothing choose between TLS and plain text as libpq does.

use weir_tests::Postgres;

use super::{Certificates, standalone::postgres_with_tls};

/// Whether a connection with these options uses TLS, as the server sees it.
async fn uses_tls(postgres: &Postgres, login: &str, options: &str) -> weir_native::Result<bool> {
    let (address, name) = (postgres.address, rand::random::<u64>());
    let url = format!("postgres://{login}@{address}/postgres?application_name={name}{options}");
    let client = weir_native::Postgres::new(&url)?;
    client.ping().await?;
    let sql = format!(
        "select ssl from pg_stat_ssl join pg_stat_activity using (pid) where application_name = '{name}'"
    );
    let observer = postgres.connect().await;
    observer.batch_execute("set role none").await.unwrap();
    Ok(observer.query_one(&sql, &[]).await.unwrap().get(0))
}

#[tokio::test]
async fn tls_is_used_when_it_is_offered_and_each_mode_falls_back_when_it_is_refused() {
    let postgres = postgres_with_tls(&Certificates::for_name("DNS:other.test")).await;
    for (login, options, expected) in [
        ("postgres", "", Some(true)),
        ("postgres", "&sslmode=prefer", Some(true)),
        ("postgres", "&sslmode=allow", Some(false)),
        ("postgres", "&sslmode=disable", Some(false)),
        ("weir:secret", "&channel_binding=require", Some(true)),
        ("weir:secret", "&sslmode=allow", Some(true)),
        ("weir:secret", "&sslmode=disable", None),
        ("plain", "", Some(false)),
    ] {
        assert_eq!(uses_tls(&postgres, login, options).await.ok(), expected, "{login} {options}");
    }
    for options in ["", "&sslmode=allow"] {
        let error = uses_tls(&postgres, "weir:wrong", options).await.unwrap_err().to_string();
        assert!(error.contains("password authentication failed"), "{error}");
    }
}

#[tokio::test]
async fn a_server_with_no_usable_tls_is_reached_in_plain_text_unless_tls_is_required() {
    let postgres = postgres_with_tls(&Certificates::new()).await;
    let no_shared_cipher =
        "ssl = on\nssl_max_protocol_version = 'TLSv1.2'\nssl_ciphers = 'ECDHE-ECDSA-AES128-SHA256'";
    for settings in [no_shared_cipher, "ssl = off"] {
        postgres.write_file("postgresql.auto.conf", settings);
        postgres.restart().await;
        assert_eq!(uses_tls(&postgres, "postgres", "").await, Ok(false), "{settings}");
        assert!(uses_tls(&postgres, "postgres", "&sslmode=require").await.is_err());
    }
}
