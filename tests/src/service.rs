//! One replica of `weir serve`.

use std::{ffi::OsStr, net::SocketAddr, process::Command};

use tempfile::TempDir;
use weir_core::{
    SECOND,
    wire::{self, Frame, Operation},
};

use crate::{Client, NAMESPACE, Process, free_address, sum_of_samples, tools};

pub struct Service {
    pub process: Process,
    pub address: SocketAddr,
    pub client: Client,
    _directory: TempDir,
}

impl Service {
    /// `arguments` follow `weir serve --listen ADDR`.
    pub async fn start(arguments: &[impl AsRef<OsStr>]) -> Self {
        let mut command = tools::weir();
        command.arg("serve").args(arguments);
        Self::start_command(command).await
    }

    pub async fn start_command(mut command: Command) -> Self {
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        command.args(["--listen", &address.to_string()]);
        let process = Process::spawn("weir serve", command, directory.path().join("log"));
        let service =
            Self { process, address, client: Client::new(address), _directory: directory };
        service.until_ready().await;
        service
    }

    pub async fn restart(&self) {
        self.process.restart();
        self.until_ready().await;
    }

    async fn until_ready(&self) {
        self.process
            .until_ready(async || self.client.get("/healthz").try_send().await.is_ok())
            .await;
    }

    /// Sends one batch, as the filter does.
    pub async fn batch<O: Operation>(&self, operations: &[O]) -> Vec<Frame<O::Reply>> {
        let mut body = wire::begin_batch(NAMESPACE, 10 * SECOND);
        body.extend(operations.iter().flat_map(wire::encode));
        let call = self.client.post(O::PATH).header("content-type", wire::CONTENT_TYPE);
        let reply = call.body(body).await;
        let frames = wire::split_reply(&reply.body, operations.len()).unwrap();
        frames.into_iter().map(|frame| wire::decode(frame).unwrap()).collect()
    }

    pub async fn metric(&self, prefix: &str) -> f64 {
        sum_of_samples(&self.client.get("/metrics").await.text(), prefix)
    }
}
