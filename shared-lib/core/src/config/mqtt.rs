//! The settings of MQTT connections.

use serde::Deserialize;

use super::Span;
use crate::SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// An HTTP filter, which also reads MQTT inside a WebSocket.
    #[default]
    Http,
    /// A network filter, before `tcp_proxy`.
    Mqtt,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Mqtt {
    /// Report to the registry which devices are connected.
    pub presence: bool,
    /// How long a client has to send its CONNECT, and then the broker to accept it. Default: `10s`.
    pub connect_timeout: Span,
    /// How long a packet that cannot be refused may wait for its turn. Default: `5s`; at most `1m`.
    pub max_wait: Span,
}

impl Default for Mqtt {
    fn default() -> Self {
        Self {
            presence: false,
            connect_timeout: Span::of::<{ 10 * SECOND }>(),
            max_wait: Span::of::<{ 5 * SECOND }>(),
        }
    }
}
