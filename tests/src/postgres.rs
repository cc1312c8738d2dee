//! A Postgres server with an empty database.

use std::{
    fs,
    net::SocketAddr,
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
    path::Path,
    process::Command,
};

use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use crate::{Process, free_address, tools::tool};

const NOBODY: u32 = 65_534;

pub struct Postgres {
    pub process: Process,
    pub address: SocketAddr,
    directory: TempDir,
}

/// Postgres refuses to run as root. So root runs it as nobody, or, if nobody may read the tools, in
/// a user namespace where root only goes by that name.
pub fn unprivileged(program: &Path) -> Command {
    let mut command = Command::new(program);
    if nix::unistd::geteuid().is_root() {
        let is_open =
            |folder: &Path| fs::metadata(folder).is_ok_and(|m| m.permissions().mode() & 1 == 1);
        if fs::canonicalize(program).unwrap().ancestors().all(is_open) {
            command.uid(NOBODY).gid(NOBODY);
        } else {
            command = Command::new("unshare");
            command.arg(format!("--map-user={NOBODY}")).arg(program);
        }
    }
    command.current_dir("/");
    command
}

impl Postgres {
    /// Tests kill the server and never the machine, so they need no fsync.
    pub async fn start() -> Self {
        Self::start_with(&["fsync=off"]).await
    }

    pub async fn start_with(settings: &[&str]) -> Self {
        let mut initdb = unprivileged(&tool("initdb"));
        initdb.args([
            "--no-sync",
            "--auth=trust",
            "--username=postgres",
            "--no-locale",
            "--encoding=UTF8",
        ]);
        Self::launch(initdb, settings).await
    }

    /// A copy that streams from this server.
    pub async fn start_standby(&self) -> Self {
        let mut backup = unprivileged(&tool("pg_basebackup"));
        backup.args(["--no-sync", "--checkpoint=fast", "--write-recovery-conf", "-d", &self.url()]);
        Self::launch(backup, &["fsync=off"]).await
    }

    /// `make_data` fills the data directory.
    async fn launch(mut make_data: Command, settings: &[&str]) -> Self {
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
        let data = directory.path().join("data");
        let made = make_data.arg("-D").arg(&data).output().unwrap();
        assert!(made.status.success(), "{make_data:?}: {}", String::from_utf8_lossy(&made.stderr));

        let mut command = unprivileged(&tool("postgres"));
        command.arg("-D").arg(&data).args([
            "-h",
            &address.ip().to_string(),
            "-p",
            &address.port().to_string(),
        ]);
        // Memory-mapped files go with the directory, where POSIX segments would outlive a kill.
        let usual =
            ["unix_socket_directories=", "dynamic_shared_memory_type=mmap", "io_method=sync"];
        usual.iter().chain(settings).for_each(|setting| _ = command.args(["-c", setting]));
        let process = Process::spawn("postgres", command, directory.path().join("log"));
        let postgres = Self { process, address, directory };
        postgres.until_ready().await;
        postgres
    }

    /// After a crash, and through recovery.
    pub async fn restart(&self) {
        self.process.kill();
        // It refuses to start while a killed backend is still attached to its shared memory.
        _ = fs::remove_file(self.directory.path().join("data/postmaster.pid"));
        crate::eventually("postgres starts again", async || {
            self.process.restart();
            loop {
                match self.try_connect("postgres").await {
                    Ok(_) => return true,
                    Err(_) if self.process.exit_status().is_some() => return false,
                    Err(_) => crate::sleep_ms(20).await,
                }
            }
        })
        .await;
    }

    /// Writes a file in the data directory that only the server's user can read.
    pub fn write_file(&self, name: &str, text: &str) {
        let data = self.directory.path().join("data");
        let (file, owner) = (data.join(name), fs::metadata(data).unwrap().uid());
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        chown(file, Some(owner), None).unwrap();
    }

    async fn until_ready(&self) {
        self.process.until_ready(async || self.try_connect("postgres").await.is_ok()).await;
    }

    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    pub fn url_of(&self, database: &str) -> String {
        format!("postgres://postgres@{}/{database}", self.address)
    }

    /// For the library under test.
    pub fn client(&self) -> weir_native::Postgres {
        weir_native::Postgres::new(&self.url()).unwrap()
    }

    pub async fn try_connect(&self, database: &str) -> Result<Client, tokio_postgres::Error> {
        let (client, connection) = tokio_postgres::connect(&self.url_of(database), NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub async fn connect(&self) -> Client {
        self.try_connect("postgres").await.unwrap()
    }

    pub async fn run(&self, sql: &str) {
        self.connect().await.batch_execute(sql).await.unwrap();
    }

    /// The one `bigint` that a query gives.
    pub async fn number(&self, sql: &str) -> i64 {
        self.connect().await.query_one(sql, &[]).await.unwrap().get(0)
    }
}

impl Drop for Postgres {
    /// An immediate shutdown, which unlike a kill gives back its System V segment.
    fn drop(&mut self) {
        if self.process.is_running() {
            self.process.thaw();
            self.process.signal(nix::sys::signal::Signal::SIGQUIT);
            while self.process.exit_status().is_none() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        }
    }
}
