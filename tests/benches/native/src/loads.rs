//! The loads that wrk cannot make.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use weir::{Message, Turn, Weir};

pub struct Plan {
    callers: usize,
    time: Duration,
    first: u64,
}

impl Plan {
    pub fn parse(callers: &str, seconds: &str, first: &str) -> Result<Self> {
        let time = Duration::from_secs(seconds.parse()?);
        Ok(Self { callers: callers.parse()?, time, first: first.parse()? })
    }

    /// `call` gets a number that is never repeated, and says whether it was accepted.
    async fn run(&self, call: impl AsyncFn(u64) -> Result<bool>) -> Result<()> {
        let (next, refused) = (Cell::new(self.first), Cell::new(0));
        let (latencies, began) = (RefCell::new(Vec::new()), Instant::now());
        let caller = async |_| {
            while began.elapsed() < self.time {
                let sent = Instant::now();
                let accepted = call(next.replace(next.get() + 1)).await?;
                refused.set(refused.get() + u64::from(!accepted));
                latencies.borrow_mut().push(sent.elapsed().as_micros() as u64);
            }
            anyhow::Ok(())
        };
        try_join_all((0..self.callers).map(caller)).await?;
        let (micros, mut latencies) = (began.elapsed().as_micros(), latencies.into_inner());
        latencies.sort_unstable();
        let count = latencies.len();
        let summary = serde_json::json!({
            "requests": count, "micros": micros, "refused": refused.get(), "broken": 0,
            "p50": latencies[count / 2], "p99": latencies[count * 99 / 100], "next": next.get(),
        });
        println!("{summary}");
        Ok(())
    }
}

/// Keyed unary calls of 1 KB, over eight connections.
pub async fn grpc(address: &str, plan: Plan) -> Result<()> {
    let mut connections = Vec::new();
    for _ in 0..8 {
        let socket = tokio::net::TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = h2::client::handshake(socket).await?;
        tokio::spawn(connection);
        connections.push(sender);
    }
    // A frame of 1,003 bytes, which hold a string of 1,000 in field 2.
    let message = Bytes::from([&b"\0\0\0\x03\xeb\x12\xe8\x07"[..], &[b'x'; 1000]].concat());
    plan.run(async |number| {
        let request = http::Request::post("http://shop/shop.Orders/Create")
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("x-user", "ada")
            .header("idempotency-key", number);
        let mut sender = connections[number as usize % connections.len()].clone().ready().await?;
        let (response, mut stream) = sender.send_request(request.body(())?, false)?;
        stream.send_data(message.clone(), true)?;
        let mut body = response.await?.into_body();
        while let Some(chunk) = body.data().await {
            body.flow_control().release_capacity(chunk?.len())?;
        }
        Ok(body.trailers().await?.is_some_and(|trailers| trailers["grpc-status"] == "0"))
    })
    .await
}

/// QoS 1 publishes of 100 bytes in MQTT 3.1.1. A call sends `in_flight` of them as one device, and
/// waits for their acknowledgements.
pub async fn mqtt(address: &str, in_flight: u8, plan: Plan) -> Result<()> {
    let mut idle = Vec::new();
    for number in 0..plan.callers {
        let mut socket = tokio::net::TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        socket
            .write_all(format!("\x10\x12\0\x04MQTT\x04\x02\0\0\0\x06d{number:05}").as_bytes())
            .await?;
        anyhow::ensure!(socket.read_u32().await? == 0x2002_0000, "a CONNECT was refused");
        idle.push(socket);
    }
    let publish = |id| [&b"\x32\x70\0\x08readings\0"[..], &[id], &[b'x'; 100]].concat();
    let (publishes, idle) = (Vec::from_iter((1..=in_flight).flat_map(publish)), RefCell::new(idle));
    let acks = Vec::from_iter((1..=in_flight).flat_map(|id| [0x40, 2, 0, id]));
    plan.run(async |_| {
        let (mut socket, mut got) = (idle.borrow_mut().pop().unwrap(), vec![0; acks.len()]);
        socket.write_all(&publishes).await?;
        socket.read_exact(&mut got).await?;
        idle.borrow_mut().push(socket);
        Ok(got == acks)
    })
    .await
}

/// Claims of new messages, one to a call, as a consumer makes them.
pub async fn claims(redis: &str, postgres: &str, plan: Plan) -> Result<()> {
    let billing =
        Weir::builder("shop").postgres(postgres).redis(redis).open().await?.consumer("billing");
    plan.run(async |number| {
        let turn = billing.claim(Message::new(&number.to_string(), br#"{"total":30}"#)).await?;
        Ok(matches!(turn, Turn::First(_)))
    })
    .await
}
