//! Sends each request to the Cluster node that serves its slot.
//!
//! The `redis` crate's Cluster client holds back every request while it reads the slots again, and
//! that waits for every node. Here each node has a [`Link`] of its own, and no request waits for a
//! node that it does not need.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, select_ok, try_join_all},
};
use rand::seq::SliceRandom;
use redis::{Arg, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, RedisResult, Value};
use tokio::time::sleep;

use super::{
    redis_link::{Link, Request},
    redis_topology::Server,
};

pub const SLOTS: u16 = 16_384;
/// Enough retries to follow a slot that moves, and soon enough to be of use.
const MAX_RETRIES: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// If a node has not told the slots in this time, the next one is asked as well.
const ASK_NEXT_AFTER: Duration = Duration::from_millis(25);

/// A host and a port.
type Address = (String, u16);
type Refresh = Shared<BoxFuture<'static, RedisResult<()>>>;

pub struct Cluster {
    seeds: Vec<Address>,
    /// Every node is reached as this one is, but for its address.
    template: ConnectionInfo,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// In order of their slots.
    ranges: Vec<SlotRange>,
    links: HashMap<Address, Arc<Link>>,
    last_refresh: Option<(Instant, Refresh)>,
}

struct SlotRange {
    slots: RangeInclusive<u16>,
    primary: Address,
    replicas: Vec<Address>,
}

pub fn slot_of(key: &[u8]) -> u16 {
    let tag = || {
        let rest = &key[key.iter().position(|&byte| byte == b'{')? + 1..];
        Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]).filter(|tag| !tag.is_empty())
    };
    crc16::State::<crc16::XMODEM>::calculate(tag().unwrap_or(key)) % SLOTS
}

impl Cluster {
    pub fn new(seeds: &[ConnectionInfo]) -> Self {
        let template = seeds[0].clone();
        let seeds = seeds.iter().filter_map(|seed| match seed.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Some((host.clone(), *port))
            }
            _ => None,
        });
        Self { seeds: seeds.collect(), template, state: Mutex::default() }
    }

    /// A request with no key goes to every primary, and gives a map of their replies.
    pub async fn send(
        self: &Arc<Self>,
        request: &Request,
        send_by: Option<Instant>,
    ) -> RedisResult<Value> {
        let Some(slot) = commands(request).into_iter().find_map(first_key).map(slot_of) else {
            return self.send_to_all(request, send_by).await;
        };
        let (mut node, mut is_importing, mut retries) = (self.primary_of(slot).await?, false, 0);
        loop {
            let link = self.link(&node);
            let reply = if is_importing {
                send_asking(&link, request, send_by).await
            } else {
                link.send(request, send_by).await
            };
            let error = match reply {
                Err(error) if retries < MAX_RETRIES => error,
                reply => return reply,
            };
            retries += 1;
            if error.is_io_error() || matches!(error.code(), Some("MOVED" | "CLUSTERDOWN")) {
                drop(self.refresh());
            }
            let target = error.redirect_node().and_then(|(to, _)| redirect_address(to, &node));
            match (error.code(), target) {
                (Some(code), Some(target)) => (node, is_importing) = (target, code == "ASK"),
                (Some("TRYAGAIN"), _) => sleep(RETRY_PAUSE).await,
                _ => return Err(error),
            }
        }
    }

    async fn send_to_all(
        self: &Arc<Self>,
        request: &Request,
        send_by: Option<Instant>,
    ) -> RedisResult<Value> {
        self.refresh().await?;
        let primaries: HashSet<Address> =
            self.state().ranges.iter().map(|range| range.primary.clone()).collect();
        let replies = primaries.into_iter().map(|node| async move {
            let reply = self.link(&node).send(request, send_by).await?;
            RedisResult::Ok((Value::BulkString(format!("{}:{}", node.0, node.1).into()), reply))
        });
        Ok(Value::Map(try_join_all(replies).await?))
    }

    async fn primary_of(self: &Arc<Self>, slot: u16) -> RedisResult<Address> {
        let known = || {
            let ranges = &self.state().ranges;
            let range = ranges.get(ranges.partition_point(|range| *range.slots.end() < slot))?;
            range.slots.contains(&slot).then(|| range.primary.clone())
        };
        if let Some(primary) = known() {
            return Ok(primary);
        }
        self.refresh().await?;
        known().ok_or_else(|| (ErrorKind::Client, "no Cluster node serves the slot").into())
    }

    fn link(&self, node: &Address) -> Arc<Link> {
        let mut state = self.state();
        if let Some(link) = state.links.get(node) {
            return link.clone();
        }
        let mut address = self.template.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
            &mut address
        {
            (*host, *port) = node.clone();
        }
        let server = Server::Fixed(Box::new(self.template.clone().set_addr(address)));
        state.links.entry(node.clone()).or_insert(Link::new(server).into()).clone()
    }

    /// Reads the slots again in the background, unless that is under way or has just been done.
    fn refresh(self: &Arc<Self>) -> Refresh {
        let mut state = self.state();
        if let Some((began, refresh)) = &state.last_refresh
            && (refresh.peek().is_none() || began.elapsed() < MIN_REFRESH_INTERVAL)
        {
            return refresh.clone();
        }
        let refresh = self.clone().read_slots().boxed().shared();
        state.last_refresh = Some((Instant::now(), refresh.clone()));
        tokio::spawn(refresh.clone());
        refresh
    }

    async fn read_slots(self: Arc<Self>) -> RedisResult<()> {
        let mut nodes: Vec<Address> = self.nodes(&self.state()).into_iter().collect();
        // A node that is cut off from the others must not always be the one that is believed.
        nodes.shuffle(&mut rand::rng());
        let cluster = &self;
        let mut answers = Vec::new();
        for (turn, node) in (0..).zip(nodes) {
            answers.push(Box::pin(async move {
                sleep(ASK_NEXT_AFTER * turn).await;
                cluster.ask_for_slots(&node).await
            }));
        }
        let (ranges, _) = select_ok(answers).await?;

        let mut state = self.state();
        state.ranges = ranges;
        let nodes = self.nodes(&state);
        state.links.retain(|node, _| nodes.contains(node));
        Ok(())
    }

    async fn ask_for_slots(&self, node: &Address) -> RedisResult<Vec<SlotRange>> {
        let request = Request::Command(redis::cmd("CLUSTER").arg("SLOTS").clone());
        let reply = self.link(node).send(&request, None).await?;
        let rows = reply.as_sequence().unwrap_or_default();
        let mut ranges: Vec<_> = rows.iter().filter_map(|row| parse_range(row, node)).collect();
        if ranges.is_empty() {
            return Err((ErrorKind::Client, "the Cluster has no slots").into());
        }
        ranges.sort_by_key(|range| *range.slots.start());
        Ok(ranges)
    }

    fn nodes(&self, state: &State) -> HashSet<Address> {
        let members = state.ranges.iter().flat_map(|r| r.replicas.iter().chain([&r.primary]));
        members.chain(&self.seeds).cloned().collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A node that is importing a slot serves it only to a command that directly follows `ASKING`.
async fn send_asking(
    link: &Link,
    request: &Request,
    send_by: Option<Instant>,
) -> RedisResult<Value> {
    if matches!(request, Request::Pipeline(pipeline) if pipeline.is_transaction()) {
        return Err((ErrorKind::Client, "a transaction cannot follow a slot that moves").into());
    }
    let mut asking = redis::pipe();
    for command in commands(request) {
        asking.cmd("ASKING").ignore().add_command(command.clone());
    }
    Ok(match (request, link.send(&Request::Pipeline(asking), send_by).await?) {
        (Request::Command(_), Value::Array(mut replies)) => replies.pop().unwrap_or(Value::Nil),
        (_, replies) => replies,
    })
}

fn commands(request: &Request) -> Vec<&Cmd> {
    match request {
        Request::Command(command) => vec![command],
        Request::Pipeline(pipeline) => pipeline.cmd_iter().collect(),
    }
}

/// All of Weir's keys have one prefix, and in a command they come before any data.
fn first_key(command: &Cmd) -> Option<&[u8]> {
    command.args_iter().find_map(|argument| match argument {
        Arg::Simple(bytes) if bytes.starts_with(b"weir:") => Some(bytes),
        _ => None,
    })
}

/// One row of `CLUSTER SLOTS`, as told by the node `asked`.
fn parse_range(row: &Value, asked: &Address) -> Option<SlotRange> {
    let number = |value: &Value| redis::from_redis_value_ref::<u16>(value).ok();
    let node = |value: &Value| {
        let [host, port, ..] = value.as_sequence()? else { return None };
        let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
        Some(address(&host.unwrap_or_default(), number(port)?, asked))
    };
    let [first, last, primary, replicas @ ..] = row.as_sequence()? else { return None };
    Some(SlotRange {
        slots: number(first)?..=number(last)?,
        primary: node(primary)?,
        replicas: replicas.iter().filter_map(node).collect(),
    })
}

fn redirect_address(target: &str, asked: &Address) -> Option<Address> {
    let (host, port) = target.rsplit_once(':')?;
    Some(address(host.trim_matches(['[', ']']), port.parse().ok()?, asked))
}

/// A node leaves out the host when it is the one that the client already uses.
fn address(host: &str, port: u16, asked: &Address) -> Address {
    (if host.is_empty() { &asked.0 } else { host }.to_owned(), port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_comes_from_the_first_hash_tag_or_else_the_whole_key() {
        let keys = ["foo", "weir:{foo}:{bar}", "bar", "foo{}{bar}"];
        assert_eq!(keys.map(|key| slot_of(key.as_bytes())), [12_182, 12_182, 5061, 8363]);
    }

    #[test]
    fn a_redirect_may_name_an_ipv6_host_or_none() {
        let asked = ("seed".to_owned(), 1);
        assert_eq!(redirect_address("::1:6380", &asked), Some(("::1".to_owned(), 6380)));
        assert_eq!(redirect_address(":6380", &asked), Some(("seed".to_owned(), 6380)));
    }
}
