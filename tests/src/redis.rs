//! A Redis server that keeps nothing on disk.

use std::{net::SocketAddr, process::Command};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::{Process, free_address, tools::tool};

pub struct Redis {
    pub process: Process,
    pub address: SocketAddr,
    login: String,
    _directory: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    pub async fn start_with(arguments: &[&str]) -> Self {
        Self::launch("", None, arguments).await
    }

    /// From a config file, which a Sentinel needs, and with a password on the default user.
    pub async fn start_locked(config: &str, password: &str, arguments: &[&str]) -> Self {
        Self::launch(&format!("requirepass {password}\n{config}"), Some(password), arguments).await
    }

    async fn launch(config: &str, password: Option<&str>, arguments: &[&str]) -> Self {
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        let file = directory.path().join("redis.conf");
        std::fs::write(&file, config).unwrap();
        let mut command = Command::new(tool("redis-server"));
        command.arg(file);
        command.args(["--bind", &address.ip().to_string(), "--port", &address.port().to_string()]);
        command.args(["--save", ""]).args(arguments).current_dir(&directory);
        let process = Process::spawn("redis", command, directory.path().join("log"));
        let login = password.map_or_default(|password| format!(":{password}@"));
        let redis = Self { process, address, login, _directory: directory };
        redis.until_ready().await;
        redis
    }

    /// It comes back empty.
    pub async fn restart(&self) {
        self.process.restart();
        self.until_ready().await;
    }

    async fn until_ready(&self) {
        self.process
            .until_ready(async || tokio::net::TcpStream::connect(self.address).await.is_ok())
            .await;
    }

    pub fn url(&self) -> String {
        format!("redis://{}{}", self.login, self.address)
    }

    /// For the library under test.
    pub fn client(&self) -> weir_native::Redis {
        weir_native::Redis::new(&self.url()).unwrap()
    }

    pub async fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let mut connection =
            redis::Client::open(self.url())?.get_multiplexed_async_connection().await?;
        redis::cmd(words[0]).arg(&words[1..]).query_async(&mut connection).await
    }

    pub async fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_run(words).await.unwrap()
    }
}
