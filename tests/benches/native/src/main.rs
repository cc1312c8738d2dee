//! Started by `make bench`. The loads print the same summary as `load.lua`.

mod application;
mod loads;

use anyhow::{Result, bail};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match *arguments.iter().map(String::as_str).collect::<Vec<_>>() {
        ["application", address] => application::serve(address).await,
        ["grpc", address, callers, seconds, first] => {
            loads::grpc(address, loads::Plan::parse(callers, seconds, first)?).await
        }
        ["mqtt", address, in_flight, callers, seconds, first] => {
            loads::mqtt(address, in_flight.parse()?, loads::Plan::parse(callers, seconds, first)?)
                .await
        }
        ["claims", redis, postgres, callers, seconds, first] => {
            loads::claims(redis, postgres, loads::Plan::parse(callers, seconds, first)?).await
        }
        _ => bail!("expected `application`, `grpc`, `mqtt` or `claims`, with its arguments"),
    }
}
