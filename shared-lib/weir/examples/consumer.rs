//! A consumer whose work lies outside Postgres, such as a call to a payment provider.
//!
//! With `WEIR_POSTGRES` set: `cargo run -p weir --example consumer`.

use std::{env, error::Error};

use weir::{Message, Turn, Weir};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let weir = Weir::builder("shop").postgres(env::var("WEIR_POSTGRES")?).open().await?;
    let payments = weir.consumer("payments");

    // A broker delivers at least once.
    for (id, payload) in [("order-1", "30"), ("order-2", "45"), ("order-1", "30")] {
        match payments.claim(Message::new(id, payload.as_bytes())).await? {
            Turn::First(ticket) => {
                println!("{id}: charged");
                payments.complete(&ticket, b"receipt").await?;
            }
            Turn::Duplicate(_receipt) => println!("{id}: duplicate"),
            Turn::Running { retry_after } => println!("{id}: deliver it again in {retry_after:?}"),
            Turn::Unknown { .. } | Turn::OtherPayload => println!("{id}: to the dead-letter queue"),
        }
    }
    Ok(())
}
