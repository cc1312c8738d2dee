//! A consumer whose work is in Postgres. The claim commits with the work, or neither does.
//!
//! With `WEIR_REDIS` and `WEIR_POSTGRES` set: `cargo run -p weir --example exactly_once`.

use std::{env, error::Error};

use weir::{
    Postgres, Redis,
    idempotency::{AnswerKeys, Idempotency, InTransaction, Messages},
    tokio_postgres::{NoTls, connect},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let (url, redis) = (env::var("WEIR_POSTGRES")?, Redis::new(&env::var("WEIR_REDIS")?)?);
    let idempotency = Idempotency::new(redis, Some(Postgres::new(&url)?), AnswerKeys::default());
    idempotency.migrate().await?;
    let _pruning = idempotency.keep_pruning();
    let messages = Messages::new(idempotency, "shop".parse()?, "accounts");

    let (mut database, connection) = connect(&url, NoTls).await?;
    tokio::spawn(connection);
    database.batch_execute("create table if not exists charges (id text, amount text)").await?;

    for (id, amount) in [("order-1", "30"), ("order-2", "45"), ("order-1", "30")] {
        let transaction = database.transaction().await?;
        match messages.claim_in(&transaction, id, amount.as_bytes()).await? {
            InTransaction::First => {
                transaction.execute("insert into charges values ($1, $2)", &[&id, &amount]).await?;
                println!("{id}: charged");
            }
            InTransaction::Duplicate => println!("{id}: duplicate"),
            InTransaction::OtherPayload => println!("{id}: to the dead-letter queue"),
        }
        transaction.commit().await?;
    }
    Ok(())
}
