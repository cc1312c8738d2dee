//! Deduplication for message consumers: from Rust, from C, as JSON and in SQL.

mod api;
mod brokers;
mod c;
mod rust;

use weir::Weir;
use weir_tests::{Postgres, Redis, Service};

struct Stores {
    redis: Redis,
    postgres: Postgres,
}

impl Stores {
    async fn start() -> Self {
        Self { redis: Redis::start().await, postgres: Postgres::start().await }
    }

    async fn open(&self) -> Weir {
        Weir::builder("shop")
            .postgres(self.postgres.url())
            .redis(self.redis.url())
            .open()
            .await
            .unwrap()
    }

    async fn serve(&self) -> Service {
        Service::start(&["--redis", &self.redis.url(), "--postgres", &self.postgres.url()]).await
    }
}
