//! Follows blooms with the library alone.

use std::time::Duration;

use weir_core::lookups::{Check, IdKind, Presence};
use weir_native::lookups::{Attach, BloomManager, Column, Definition, Ids, Lookups};
use weir_tests::{NAMESPACE, Redis, eventually};

pub fn attach(table: &str, column: &str) -> Attach {
    Attach {
        namespace: NAMESPACE.parse().unwrap(),
        name: "items".parse().unwrap(),
        ids: Ids::Table(Column { table: table.to_owned(), column: column.to_owned() }),
        watch: Vec::new(),
        false_positive_rate: 1e-7,
    }
}

/// A replica of the service, and the operator's view of its one bloom.
pub struct Follower(Lookups, weir_native::Postgres, Redis);

impl Follower {
    pub async fn start(source: weir_native::Postgres) -> Self {
        let redis = Redis::start().await;
        let lookups = Lookups::new(redis.client(), vec![source.clone()], Duration::from_secs(600));
        Self(lookups, source, redis)
    }

    pub async fn presence(&self, id: i64) -> Presence {
        self.presence_in("items", id).await
    }

    pub async fn presence_in(&self, bloom: &str, id: i64) -> Presence {
        let (bloom, id) = (bloom.to_owned(), id.to_string());
        let check = Check { bloom, kind: IdKind::Integer, id, missed: None };
        self.0.check(&NAMESPACE.parse().unwrap(), vec![check]).await.remove(0).unwrap().0
    }

    pub async fn until_ready(&self) {
        eventually("it is ready", async || self.presence(-1).await == Presence::Absent).await;
    }

    pub async fn is_not_ready_because(&self, reason: &str) {
        eventually(&format!("the reason is {reason}"), async || match self.presence(-1).await {
            Presence::NotReady(given) => given.contains(reason),
            other => panic!("expected it not to be ready, found {other:?}"),
        })
        .await;
        let given = self.status(self.1.clone()).await.unwrap();
        assert!(given.contains(reason), "{given}");
    }

    pub async fn status(&self, source: weir_native::Postgres) -> Option<String> {
        let definition = Definition::all(&source).await.unwrap().remove(0);
        BloomManager::new(self.2.client(), definition).status().await.unwrap().not_ready
    }
}
