//! Reads a request's tags, and shows them to routes, access logs and metrics.

use std::rc::Rc;

use weir_core::{
    MILLISECOND, Micros,
    lru::Lru,
    tags::{
        Tag, Tags, describe,
        registry::{Device, Find},
    },
};

use crate::{exchange::Exchange, host, service::Lane, worker::Worker};

/// How long a registry entry is trusted, from when it was asked for.
const FRESH_FOR: Micros = 1500 * MILLISECOND;
/// A client that is unknown has often just connected, with its event on the way.
const UNKNOWN_FOR: Micros = 200 * MILLISECOND;

/// Each entry with when it was asked for. `None` is a device that the registry does not have.
pub type Devices = Lru<Find, (Option<Rc<Device>>, Micros)>;

pub async fn read<'c>(exchange: &mut Exchange<'c>) -> Tags<'c> {
    let (worker, config) = (exchange.worker, exchange.config);
    let mut tags = Tags::read(config, &exchange.request, exchange);
    if let Some(question) = tags.registry_question(config)
        && let Some(device) = find_device(worker, question).await
    {
        tags.add_device(config, &device);
    }

    tags.add_fallback_address(config, exchange);

    for (name, rule) in &config.tags {
        let tag = tags.get(name);
        worker.metrics.count("tag", name, if tag.is_some() { "found" } else { "missing" });
        if let Some(header) = &rule.forward {
            // A claim or a query may hold a line break, which no header can.
            let text = tag.and_then(Tag::text).filter(|it| !it.iter().any(u8::is_ascii_control));
            exchange.set_header(header, text.as_deref());
        }
    }
    if let Some(http) = exchange.stream.http().filter(|_| !config.tags.is_empty()) {
        http.set_property("weir.tags", describe(tags.iter().map(|tag| tag.label())));
    }
    tags
}

/// While the registry does not answer, an old entry is better than none.
async fn find_device(worker: &Worker, question: Find) -> Option<Rc<Device>> {
    let asked = host::now();
    let cached = worker.devices.borrow_mut().get(&question).cloned();
    let count = |outcome| worker.metrics.count("registry", "devices", outcome);
    if let Some((device, at)) = &cached
        && asked - at < if device.is_some() { FRESH_FOR } else { UNKNOWN_FOR }
    {
        count("cached");
        return device.clone();
    }
    let Ok(device) = worker.ask(Lane::Devices, &question).await else {
        count("unavailable");
        return cached?.0;
    };
    count("fetched");
    let heap = question.id().len() + device.as_ref().map_or(0, Device::heap_bytes);
    let device = device.map(Rc::new);
    worker.devices.borrow_mut().insert(question, (device.clone(), asked), heap);
    device
}
