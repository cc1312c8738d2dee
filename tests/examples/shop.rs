//! The demo shop by itself: `shop LISTEN_ADDRESS POSTGRES_URL`.

use anyhow::{Context, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (listen, postgres) =
        arguments.next().zip(arguments.next()).context("usage: shop ADDR URL")?;
    weir_tests::shop::open(tokio::net::TcpListener::bind(listen).await?, &postgres).await?.await
}
