//! Takes the filters' reports of which MQTT connections are open.

use weir_core::{
    MILLISECOND,
    mqtt::presence::{Report, State, TERM},
    tags::registry::Find,
};

use super::{Change, Registry, kind_of};
use crate::{Result, stores::redis::script};

script!(PRESENCE, "presence.lua");

impl Registry {
    /// A device that connects under its own id is registered, if it is new.
    pub async fn report_presence(&self, reports: &[Report]) -> Result<()> {
        let marker = self.key("presence");
        let key = |Report { client, .. }: &Report| {
            format!("{marker}:{}:{}", kind_of(client), client.id())
        };
        let keys = Vec::from_iter([marker.clone()].into_iter().chain(reports.iter().map(key)));
        let states = Vec::from_iter(
            reports.iter().map(|it| (&it.connection[..], it.state != State::Closed)),
        );
        self.redis.eval::<()>(&PRESENCE, &keys, (TERM / MILLISECOND, states)).await?;

        let opened =
            reports.iter().filter(|it| it.state == State::Opened).map(|it| it.client.clone());
        let devices = Vec::from_iter(opened.filter(|client| matches!(client, Find::Device(_))));
        if devices.is_empty() {
            return Ok(());
        }
        let new =
            devices.iter().zip(self.find(&devices).await?).filter(|(_, found)| found.is_none());
        let changes = Vec::from_iter(new.flat_map(|(device, _)| Change::to(device.id())));
        if changes.is_empty() { Ok(()) } else { self.apply_events(&changes).await.map(drop) }
    }
}
