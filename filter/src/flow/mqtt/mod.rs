//! One MQTT connection, from its CONNECT to its end, over TCP or inside a WebSocket.

mod advance;
mod early;
mod ending;
mod handshake;
mod packets;

use std::{pin::pin, rc::Rc};

pub use ending::ConnectionOutcome;
use futures_util::future::{Either, join, select};
use weir_core::{
    config::Policy,
    http::{Headers, Request},
    mqtt::Link,
    tags::{Tags, describe},
};

use super::guards::Guards;
use crate::stream::{Connection, Exchange, Watch};
use ending::Ending;
use packets::Packets;

/// Whether the request opens a WebSocket whose MQTT, if it carries any, must be read.
pub fn may_be_within(config: &Policy, request: &Request) -> bool {
    let is_limited = || config.limits.iter().any(|limit| limit.matches.may_apply_within(request));
    (config.mqtt.presence || is_limited()) && request.is_websocket()
}

pub async fn serve_tcp(guards: Rc<Guards>, connection: Connection) {
    let config = &guards.config;
    // The peer is known only once TLS has been set up, which the first packet shows.
    let read_tags = || {
        let mut tags = Tags::read(config, &Request::new(Headers::default(), false), &connection);
        tags.add_fallback_address(config, &connection);
        tags
    };
    serve(&guards, &connection, None, read_tags).await;
}

pub async fn serve_websocket<'g>(guards: &'g Guards, exchange: &mut Exchange<'_>, tags: Tags<'g>) {
    // Compression would hide the packets.
    exchange.set_header("sec-websocket-extensions", None);
    let Exchange { stream, request, .. } = &*exchange;
    if !stream.is_held() {
        return;
    }
    let names_mqtt = |name: &[u8]| name.to_ascii_lowercase().starts_with(b"mqtt");
    let is_named = request.headers.members("sec-websocket-protocol").any(names_mqtt);
    let connection = stream.open_tunnel(Link::websocket(is_named));
    stream.watch(Watch::Status);
    exchange.forward();

    let upgrade = async {
        if stream.status().await.is_some_and(|status| status != 101) {
            connection.abandon();
        }
    };
    let packets = async {
        let resting = guards.runtime.rest();
        if connection.is_mqtt().await != Ok(false) {
            drop(resting);
            serve(guards, &connection, Some(request), || tags).await;
        }
    };
    join(upgrade, packets).await;
}

async fn serve<'g>(
    guards: &'g Guards,
    connection: &Connection,
    upgrade: Option<&Request>,
    read_tags: impl FnOnce() -> Tags<'g>,
) {
    if !is_first_reader(connection) {
        return Box::pin(ending::close(guards, connection, Ending::SecondReader)).await;
    }
    let mut packets = Packets::new(guards, connection, upgrade);
    // Each stage is boxed, so that an idle connection keeps room for none.
    let ending = match Box::pin(handshake::run(&mut packets, read_tags)).await {
        Ok(accepted) => {
            guards.runtime.metrics.count(ending::RULE, ConnectionOutcome::Accepted);
            let tags = &packets.tags;
            connection.http().inspect(|it| {
                it.set_property("weir.tags", describe(tags.iter().map(|tag| tag.label())));
            });
            let client =
                tags.registry_question(&guards.config).filter(|_| guards.config.mqtt.presence);
            let _online = client.map(|client| guards.presence.connect(client));
            // Together, since a WebSocket's first packets would be lost if its client left meanwhile.
            match select(Box::pin(accepted.charge(&guards.limiter)), pin!(packets.run())).await {
                Either::Left((Ok(_slots), running)) => running.await,
                Either::Left((Err(refusal), _)) => refusal.into(),
                Either::Right((ending, charged)) => {
                    charged.await.map_or_else(Into::into, |_| ending)
                }
            }
        }
        Err(ending) => ending,
    };
    Box::pin(ending::close(guards, connection, ending)).await;
}

/// Two filters would pause into one buffer of Envoy's, and rewrite each other's bytes.
fn is_first_reader(connection: &Connection) -> bool {
    const MARK: &str = "weir.reads_mqtt";
    let Some(http) = connection.http() else { return true };
    let is_first = http.property(&[MARK]).is_none();
    http.set_property(MARK, "1");
    is_first
}
