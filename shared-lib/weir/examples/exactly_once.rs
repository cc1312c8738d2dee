//! A consumer whose work is in Postgres. The claim commits with the work, or neither does.
//!
//! With `WEIR_POSTGRES` set: `cargo run -p weir --example exactly_once`.

use std::{env, error::Error};

use weir::{
    InTransaction, Message, Weir,
    tokio_postgres::{NoTls, connect},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = env::var("WEIR_POSTGRES")?;
    let accounts = Weir::builder("shop").postgres(&url).open().await?.consumer("accounts");

    let (mut database, connection) = connect(&url, NoTls).await?;
    tokio::spawn(connection);
    database.batch_execute("create table if not exists charges (id text, amount text)").await?;

    for (id, amount) in [("order-1", "30"), ("order-2", "45"), ("order-1", "30")] {
        let transaction = database.transaction().await?;
        match accounts.claim_in(&transaction, Message::new(id, amount.as_bytes())).await? {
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
