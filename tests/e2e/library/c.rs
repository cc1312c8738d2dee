//! libweir.so, from C and from Python's ctypes.

use std::{os::unix::fs::symlink, process::Command};

use tempfile::TempDir;
use weir_tests::tools;

use super::Stores;

/// `make test-valgrind` sets `WEIR_TEST_C_RUNNER`.
#[tokio::test]
async fn a_c_program_uses_every_function_from_many_threads() {
    let (stores, directory) = (Stores::start().await, TempDir::new().unwrap());
    stores.postgres.run("create table items as select generate_series(1, 100) as id").await;
    symlink(tools::built("debug/libweir_c.so"), directory.path().join("libweir.so")).unwrap();
    let mut compile = Command::new("cc");
    compile.args([
        "-std=c11", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", "program", "-L.", "-I",
    ]);
    compile.args(
        ["shared-lib/c", "tests/e2e/library/program.c"].map(|path| tools::repository().join(path)),
    );
    compile.arg("-lweir").current_dir(&directory);
    tools::output_of(compile).await;

    let mut program = Command::new("env");
    program.args(std::env::var("WEIR_TEST_C_RUNNER").unwrap_or_default().split_whitespace());
    program.args(["./program", &stores.postgres.url(), &stores.redis.url()]);
    program.current_dir(&directory).env("LD_LIBRARY_PATH", ".");
    assert_eq!(tools::output_of(program).await, "ok\n");
}

#[tokio::test]
async fn python_handles_each_message_once_through_ctypes() {
    let stores = Stores::start().await;
    let mut example = tools::python("shared-lib/c/examples/consumer.py");
    example.arg(tools::built("debug/libweir_c.so")).env("WEIR_POSTGRES", stores.postgres.url());
    assert_eq!(
        tools::output_of(example).await,
        "order-1: charged\norder-2: charged\norder-1: duplicate of receipt-1\n"
    );
}
