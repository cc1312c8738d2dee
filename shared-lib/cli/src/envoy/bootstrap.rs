//! The file that Envoy starts from.

use serde::Serialize;

use super::{
    address::Address,
    any::{Extension, Message},
    cluster::Cluster,
    listener::Listener,
};

#[derive(Serialize)]
pub struct Bootstrap {
    pub admin: Admin,
    pub bootstrap_extensions: Vec<Extension>,
    pub static_resources: StaticResources,
}

#[derive(Serialize)]
pub struct Admin {
    pub address: Address,
}

#[derive(Serialize)]
pub struct StaticResources {
    pub listeners: Vec<Listener>,
    pub clusters: Vec<Cluster>,
}

/// The extension that enables internal listeners.
#[derive(Serialize)]
pub struct InternalListener {}

impl Message for InternalListener {
    const NAME: &str = "envoy.extensions.bootstrap.internal_listener.v3.InternalListener";
}

impl InternalListener {
    pub fn extension() -> Extension {
        Extension::new("envoy.bootstrap.internal_listener", Self {})
    }
}
