//! Runs docs/tutorial.md. Each `sh` block must print the `text` block that follows it.

use std::{fs, os::unix::fs::symlink, process::Command};

use tempfile::TempDir;
use weir_tests::{Postgres, Redis, free_address, tools};

const MARK: &str = "== the next block ==";

#[tokio::test]
async fn the_tutorial_prints_what_it_says() {
    let (redis, postgres, directory) =
        (Redis::start().await, Postgres::start().await, TempDir::new().unwrap());
    let page = fs::read_to_string(tools::repository().join("docs/tutorial.md")).unwrap();
    // Its ports are fixed, so it gets this test's own loopback address.
    let host = free_address().ip().to_string();
    let defaults = format!(
        "--listen {host}:8080 --admin {host}:9901 --application {host}:8000 --service {host}:7070"
    );
    let page = page
        .replace("127.0.0.1", &host)
        .replace("weir render envoy", &format!("weir render envoy {defaults}"));

    let (mut script, mut expected) =
        ("set -e\ntrap 'jobs -p | xargs -r kill || true' EXIT\n".to_owned(), Vec::new());
    for (kind, text) in
        page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
    {
        match kind {
            "sh" => {
                script += &format!("{text}echo {MARK}\n");
                expected.push(None);
            }
            "text" => *expected.last_mut().unwrap() = Some(text),
            _ => {}
        }
    }
    // The program finds the module beside itself.
    let programs = directory.path().join("bin");
    fs::create_dir(&programs).unwrap();
    fs::copy(tools::weir().get_program(), programs.join("weir")).unwrap();
    symlink(tools::module(), programs.join("weir.wasm")).unwrap();
    symlink(tools::tool("envoy"), programs.join("envoy")).unwrap();
    let mut shell = Command::new("timeout");
    shell.args(["150", "bash", "-c", &script]).current_dir(&directory).env_clear();
    shell.env(
        "PATH",
        format!(
            "{}:{}:/usr/bin:/bin",
            programs.display(),
            tools::repository().join(".tools/bin").display()
        ),
    );
    shell
        .env("WEIR_REDIS", redis.url())
        .env("WEIR_POSTGRES", postgres.url())
        .env("WEIR_LISTEN", format!("{host}:7070"));

    let printed = tools::output_of(shell).await;
    assert!(expected.iter().flatten().count() >= 5);
    for (printed, expected) in printed.split(&format!("{MARK}\n")).zip(expected) {
        assert_eq!(expected.unwrap_or(printed), printed);
    }
}
