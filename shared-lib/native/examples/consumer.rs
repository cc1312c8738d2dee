//! A consumer whose work lies outside Postgres, such as a call to a payment provider.
//!
//! With `WEIR_REDIS` and `WEIR_POSTGRES` set: `cargo run -p weir --example consumer`.

use std::{env, error::Error};

use weir::{
    Postgres, Redis,
    idempotency::{AnswerKeys, Idempotency, Messages, Turn},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let redis = Redis::new(&env::var("WEIR_REDIS")?)?;
    let postgres = Postgres::new(&env::var("WEIR_POSTGRES")?)?;
    let idempotency = Idempotency::new(redis, Some(postgres), AnswerKeys::default());
    let messages = Messages::new(idempotency, "shop".parse()?, "payments");

    // A broker delivers at least once.
    for (id, payload) in [("order-1", "30"), ("order-2", "45"), ("order-1", "30")] {
        match messages.claim(id, payload.as_bytes()).await? {
            Turn::First(ticket) => {
                println!("{id}: charged");
                messages.complete(ticket, b"receipt").await?;
            }
            Turn::Duplicate(_receipt) => println!("{id}: duplicate"),
            Turn::Running => println!("{id}: deliver it again later"),
            Turn::Unknown | Turn::OtherPayload => println!("{id}: to the dead-letter queue"),
        }
    }
    Ok(())
}
