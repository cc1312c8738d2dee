//! One Redis and one Postgres, both over verified TLS.

use std::fs;

use weir_tests::{Postgres, suite, traffic::Traffic};

use super::{Certificates, LOGIN, Node, passes_the_suite, start};

/// With a role `weir` that has a password, may come only over TLS, and is no superuser. It owns
/// the tables that the test makes. The role `plain` may come only without TLS.
pub async fn postgres_with_tls(certificates: &Certificates) -> Postgres {
    let postgres = Postgres::start().await;
    let [certificate, key] = ["server.crt", "server.key"]
        .map(|file| fs::read_to_string(certificates.path(file)).unwrap());
    let rules = "host all postgres all trust\nhostssl all weir all scram-sha-256\nhostnossl all plain all trust\n";
    for (file, text) in
        [("server.crt", &*certificate), ("server.key", &key), ("pg_hba.conf", rules)]
    {
        postgres.write_file(file, text);
    }
    postgres.run("alter system set ssl = on").await;
    postgres
        .run(
            "create role weir login password 'secret';
             create role plain login;
             grant create on database postgres to weir;
             grant create on schema public to weir;
             alter role postgres set role = weir",
        )
        .await;
    postgres.restart().await;
    postgres
}

fn url(postgres: &Postgres, mode: &str, trusted: &Certificates) -> String {
    let (address, roots) = (postgres.address, trusted.path("ca.crt"));
    format!("postgres://weir:secret@{address}/postgres?sslmode={mode}&sslrootcert={roots}")
}

#[tokio::test]
async fn the_suite_passes_with_tls_and_least_rights() {
    let certificates = Certificates::new();
    let (node, postgres) =
        (Node::start(&certificates, "").await, postgres_with_tls(&certificates).await);
    let setup =
        suite::setup().variable("WEIR_POSTGRES", url(&postgres, "verify-full", &certificates));
    let redis = format!("rediss://{LOGIN}@{}", node.tls);
    let stack = start(setup, redis, &certificates, postgres).await;
    let traffic = Traffic::start(&stack).await;
    passes_the_suite(&stack, &traffic, &[&node], "first").await;
    traffic.judge().await;
}

#[tokio::test]
async fn a_certificate_from_a_stranger_or_for_another_name_is_refused() {
    let (served, stranger) = (Certificates::for_name("DNS:other.test"), Certificates::new());
    let (node, postgres) = (Node::start(&served, "").await, postgres_with_tls(&served).await);
    for (trusted, cause) in
        [(&stranger, "invalid peer certificate"), (&served, "not valid for name")]
    {
        for mode in ["require", "verify-full"] {
            let refused =
                weir_native::Postgres::new(&url(&postgres, mode, trusted)).unwrap().ping().await;
            let error = refused.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        let mut command = tokio::process::Command::from(weir_tests::tools::weir());
        command.args(["limit", "list", "--namespace", "shop"]);
        command.env("WEIR_REDIS", format!("rediss://{LOGIN}@{}", node.tls));
        let output = command.env("SSL_CERT_FILE", trusted.path("ca.crt")).output().await.unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(cause), "{error}");
    }
}
