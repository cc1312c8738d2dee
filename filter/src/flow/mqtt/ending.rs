//! Closes a connection, and says why.

use std::{future::pending, pin::pin, time::Duration};

use futures_util::future::select;
use strum::IntoStaticStr;
use weir_core::{
    mqtt::{Handshake, Kind, Malformed, Packet},
    refusal::{Reason, Refusal},
};

use crate::{
    flow::guards::Guards,
    runtime::Outcome,
    stream::{Connection, Interruption},
};

pub const RULE: &str = "connections";
/// Otherwise the client would send the publishes that were admitted again.
const WAIT_FOR_ACKS: Duration = Duration::from_secs(1);
/// A close in the callback that wrote something loses it.
const LINGER: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ConnectionOutcome {
    Accepted,
    /// By the broker.
    Rejected,
    NotMqtt,
    Malformed,
    ConnectTimeout,
    Flooding,
    WrongFilter,
    /// Envoy dropped it while a publish waited for its verdict.
    CutShort,
    #[strum(transparent)]
    Refused(Reason),
}

impl Outcome for ConnectionOutcome {
    const FAMILY: &str = "mqtt";
}

pub enum Ending {
    Interrupted(Interruption),
    Rejected,
    ConnectTimeout,
    SecondReader,
    /// A packet that the protocol has no way to refuse.
    Refused(Reason),
}

impl From<Interruption> for Ending {
    fn from(interruption: Interruption) -> Self {
        Self::Interrupted(interruption)
    }
}

impl From<Malformed> for Ending {
    fn from(error: Malformed) -> Self {
        Self::Interrupted(error.into())
    }
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal.reason)
    }
}

pub async fn close(guards: &Guards, connection: &Connection, ending: Ending) {
    let (outcome, fault): (_, Option<&dyn std::fmt::Display>) = match &ending {
        Ending::Interrupted(Interruption::Closed) => return report_loss(guards, connection),
        Ending::Interrupted(Interruption::BrokerClosed | Interruption::Failed) => (None, None),
        Ending::Interrupted(Interruption::Malformed(error @ Malformed::NotMqtt)) => {
            (Some(ConnectionOutcome::NotMqtt), Some(error))
        }
        Ending::Interrupted(Interruption::Malformed(error)) => {
            (Some(ConnectionOutcome::Malformed), Some(error))
        }
        Ending::Interrupted(Interruption::Flooding) => {
            (Some(ConnectionOutcome::Flooding), Some(&"too much of what it sent is waiting"))
        }
        Ending::ConnectTimeout => (
            Some(ConnectionOutcome::ConnectTimeout),
            Some(
                &"its CONNECT, or the broker's answer, did not come within `mqtt.connect_timeout`",
            ),
        ),
        Ending::SecondReader => (
            Some(ConnectionOutcome::WrongFilter),
            Some(&"another Weir filter reads it too; put all MQTT limits in one filter JSON"),
        ),
        Ending::Rejected => (Some(ConnectionOutcome::Rejected), None),
        Ending::Refused(reason) => (Some(ConnectionOutcome::Refused(*reason)), None),
    };
    let (runtime, verdict) = (&guards.runtime, outcome.map_or("forwarded", Into::into));
    outcome.inspect(|&outcome| runtime.metrics.count(RULE, outcome));
    fault.inspect(|fault| {
        runtime.warn(verdict, format_args!("closing an MQTT connection: {fault}"));
    });
    connection.http().inspect(|http| http.set_property("weir.verdict", verdict));

    let is_accepted = connection.session().handshake() == Handshake::Accepted;
    if is_accepted && outcome.is_some() {
        connection.flush_last().await;
        let acknowledged =
            connection.until_broker(|session| session.is_acknowledged().then_some(()));
        // A QoS 2 publish is delivered only once its PUBREL has gone on too.
        let replies = async {
            if matches!(ending, Ending::Refused(_)) {
                connection.pass_replies(false).await
            } else {
                pending().await
            }
        };
        runtime.timers.timeout(WAIT_FOR_ACKS, select(pin!(acknowledged), pin!(replies))).await.ok();
    }
    runtime.timers.sleep(LINGER).await;
    connection.close().await;
}

fn report_loss(Guards { runtime, .. }: &Guards, connection: &Connection) {
    let session = connection.session();
    if let Ok(Some(Packet { kind: Kind::Publish { .. }, .. })) = session.next_packet()
        && session.handshake() == Handshake::Accepted
    {
        runtime.metrics.count(RULE, ConnectionOutcome::CutShort);
        let message = format_args!(
            "an MQTT client reset its connection, or closed a WebSocket that an HTTP filter reads, \
             while a publish waited for its verdict; Envoy has dropped that publish"
        );
        runtime.warn("cut_short", message);
    }
}
