//! Judges a finished run by what the devices and the broker saw.

use super::state::MqttConnection;
use crate::simulator::{
    scenario::{MAX_PUBLISHES, USERS},
    world::World,
};

pub fn check(world: &World) {
    let is_calm =
        world.was_calm() && (world.scenario.filter.has_service || world.processes.len() == 1);
    for (id, connection) in world.connections.iter().enumerate() {
        let is_over = !world.is_connected(id) || world.workers[connection.worker].has_crashed;
        assert!(is_over, "promise 4: connection {id} never ends");
        check_connection(id, connection, is_calm);
    }
    let mut delivered_in_all = 0;
    for user in USERS {
        let own = || world.connections.iter().filter(|it| it.device.client_id == user);
        let delivered: usize = own().map(|it| it.broker.publishes.len()).sum();
        assert!(
            delivered <= MAX_PUBLISHES * world.counters(),
            "promise 1: {user} published {delivered}"
        );
        delivered_in_all += delivered;

        // One that hangs up cannot wait for its turn, and its held tokens can keep another from theirs.
        if is_calm && own().all(|it| !it.device.is_hasty) {
            let sent: usize =
                own().filter(|it| !it.device.is_impostor).map(|it| it.device.publishes.len()).sum();
            assert_eq!(delivered, sent.min(MAX_PUBLISHES), "{user} was refused under its limit");
        }
    }
    if is_calm && world.scenario.filter.has_service {
        // Envoy drops an HTTP stream at once when its client hangs up, with a packet that waits.
        let may_lose =
            world.is_http_filter() && world.connections.iter().any(|it| it.device.is_hasty);
        let used = world.service.used("publishes");
        assert!(
            used == delivered_in_all || may_lose,
            "{used} tokens were spent on {delivered_in_all}"
        );
        assert!(
            world.service.used("sessions") == 0 && world.service.online.is_empty(),
            "a connection lingers"
        );
    }
}

fn check_connection(
    id: usize,
    MqttConnection { device, broker, .. }: &MqttConnection,
    is_calm: bool,
) {
    let mut sent = device.publishes.iter();
    let is_in_order = broker.publishes.iter().all(|publish| sent.any(|own| own == publish));
    assert!(is_in_order, "connection {id}: a publish was changed, or overtook another");
    let ids = |publishes: &[Vec<u8>]| {
        Vec::from_iter(publishes.iter().filter(|it| it[0] & 2 != 0).map(|it| it[6]))
    };
    let (sent, delivered) = (ids(&device.publishes), ids(&broker.publishes));
    let acknowledged = Vec::from_iter(device.acks.iter().map(|(id, _)| *id));
    assert!(
        sent.starts_with(&acknowledged),
        "connection {id}: {acknowledged:?} acknowledge {sent:?}"
    );
    for (packet, code) in &device.acks {
        assert_eq!(
            *code == 0,
            delivered.contains(packet),
            "connection {id}: a wrong acknowledgement"
        );
        assert!(*code == 0 || device.is_v5, "connection {id}: MQTT 3 has no refusal");
    }
    assert!(device.pongs <= device.pings, "connection {id}: the filter's own PINGRESP got through");
    if is_calm && device.is_v5 && !device.is_hasty && !device.is_impostor {
        assert_eq!(
            (acknowledged, device.pongs),
            (sent, device.pings),
            "connection {id} was left waiting"
        );
    }
}
