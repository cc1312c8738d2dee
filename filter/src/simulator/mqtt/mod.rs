//! MQTT: devices, a broker, and the connections between them through the filter.

mod broker;
mod connection;
mod devices;
pub mod promises;
pub mod state;
mod wire;
