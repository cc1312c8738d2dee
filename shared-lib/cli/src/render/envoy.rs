//! `weir render envoy`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use weir_core::config::Protocol;

use super::{
    base::Base,
    ecds,
    host_port::HostPort,
    install::{self, Installation},
};
use crate::{
    checks::{self, Proxy, Report},
    envoy::{any::to_json, file},
    files::read_config,
};

#[derive(clap::Args)]
pub struct Args {
    /// The filter JSON.
    file: PathBuf,
    /// A second filter JSON, for MQTT, to run in the same Envoy.
    #[arg(long, value_name = "FILE")]
    mqtt: Option<PathBuf>,
    /// Your own Envoy configuration, to print with Weir added. Without it, the output is a whole
    /// configuration for one application.
    #[arg(long, value_name = "FILE", conflicts_with = "Addresses")]
    into: Option<PathBuf>,
    /// Write the filters to this folder, which Envoy watches, so that `weir apply` can change them
    /// with no restart.
    #[arg(long, value_name = "DIR")]
    ecds: Option<PathBuf>,
    #[command(flatten)]
    install: install::Args,
    #[command(flatten, next_help_heading = "Without --into")]
    addresses: Addresses,
}

#[derive(clap::Args)]
struct Addresses {
    /// Where Envoy takes requests. Default: 127.0.0.1:8080, or for an MQTT filter --mqtt-listen.
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<HostPort>,
    /// Where Envoy serves its admin endpoint.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9901")]
    admin: HostPort,
    /// Where the application is. Default: 127.0.0.1:8000, or for an MQTT filter --broker.
    #[arg(long, value_name = "HOST:PORT")]
    application: Option<HostPort>,
    /// Where Envoy takes MQTT connections.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:1883")]
    mqtt_listen: HostPort,
    /// Where the MQTT broker is.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:1884")]
    broker: HostPort,
}

pub fn render(args: &Args) -> Result<Value> {
    let files = [&args.file].into_iter().chain(&args.mqtt);
    let filters: Vec<_> = files.map(|file| read_config(file)).collect::<Result<_>>()?;
    ensure!(
        args.mqtt.is_none()
            || filters.iter().map(|(it, _)| it.protocol).eq([Protocol::Http, Protocol::Mqtt]),
        "--mqtt: expected a filter JSON with `\"protocol\": \"mqtt\"`, beside one for HTTP"
    );
    let mut bootstrap = match &args.into {
        Some(path) => file::read(path)?,
        None => {
            let Addresses { listen, admin, application, mqtt_listen, broker } = &args.addresses;
            let mut base = Base::new(admin, args.install.idle_timeout);
            let (listen, upstream) = (listen.as_ref(), application.as_ref());
            for (place, (config, _)) in filters.iter().enumerate() {
                match (config.protocol, place) {
                    (Protocol::Http, _) => base.add_http(
                        config,
                        listen.unwrap_or(&HostPort::loopback(8080)),
                        upstream.unwrap_or(&HostPort::loopback(8000)),
                    ),
                    (Protocol::Mqtt, 0) => base.add_mqtt(
                        config,
                        listen.unwrap_or(mqtt_listen),
                        upstream.unwrap_or(broker),
                    ),
                    (Protocol::Mqtt, _) => base.add_mqtt(config, mqtt_listen, broker),
                }
            }
            to_json(&base.bootstrap)
        }
    };

    let mut report = Report::default();
    let installed = Installation::run(&args.install, &filters, &mut bootstrap).and_then(|notes| {
        checks::check_all(&Proxy::in_file(&bootstrap, &[])?, &mut report);
        report.refuse_problems().map(|()| notes)
    });
    let place = args.into.as_ref().map_or("Envoy".into(), |path| path.display().to_string());
    installed
        .with_context(|| format!("cannot add Weir to {place}"))?
        .iter()
        .for_each(|note| eprintln!("note: {note}"));
    if let Some(directory) = &args.ecds {
        ecds::move_filters(&mut bootstrap, directory)?;
    }
    Ok(bootstrap)
}
