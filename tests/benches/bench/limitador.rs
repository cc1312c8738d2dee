//! The peer: Limitador on Redis, behind Envoy's own ratelimit filter.

use std::{env, fs, net::SocketAddr, path::Path, path::PathBuf, process::Command};

use weir_tests::{Bootstrap, Process, Value, free_address, json};

use crate::contestant::{Limits, PERIOD_SECONDS, until_listening};

pub fn binary() -> Option<PathBuf> {
    env::var_os("LIMITADOR_SERVER").filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub async fn start(limits: Limits, storage: [&str; 2], directory: &Path) -> (Process, SocketAddr) {
    let limit = |(tag, most): &(&str, u32)| {
        json!({
            "namespace": "shop", "max_value": most, "seconds": PERIOD_SECONDS, "conditions": [],
            "variables": [format!("descriptors[0].{tag}")],
        })
    };
    // It watches the folder of its limits, where no log may be written.
    let file = directory.join("limits/limits.yaml");
    fs::create_dir(directory.join("limits")).unwrap();
    fs::write(&file, Value::from_iter(limits.iter().map(limit)).to_string()).unwrap();

    let (grpc, mut command) = (free_address(), Command::new(binary().unwrap()));
    for (name, address) in [("rls", grpc), ("http", free_address())] {
        command.arg(format!("--{name}-ip={}", address.ip()));
        command.arg(format!("--{name}-port={}", address.port()));
    }
    command.arg(file).args(storage);
    let process = Process::spawn("limitador", command, directory.join("limitador.log"));
    until_listening(&process, grpc).await;
    (process, grpc)
}

/// Takes the place of Weir's filter, and calls the cluster that would lead to Weir's service.
pub fn install(bootstrap: &mut Bootstrap, limits: Limits) {
    bootstrap.filters()[0] = json!({
        "name": "envoy.filters.http.ratelimit",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit",
            "domain": "shop",
            "timeout": "10s",
            "failure_mode_deny": true,
            "rate_limit_service": {
                "transport_api_version": "V3",
                "grpc_service": { "envoy_grpc": { "cluster_name": "weir" } },
            },
        },
    });
    let cluster = bootstrap.cluster("weir");
    let options = cluster["typed_extension_protocol_options"].as_object_mut().unwrap();
    let options = options.values_mut().next().unwrap();
    *options = json!({ "@type": options["@type"], "explicit_http_config": { "http2_protocol_options": {} } });
    let action = |(tag, _): &(&str, u32)| {
        let header = json!({ "header_name": format!("x-{tag}"), "descriptor_key": tag });
        json!({ "request_headers": header })
    };
    let actions = Value::from_iter(limits.iter().map(action));
    bootstrap.edit_routes(|routes| {
        routes[0]["route"]["rate_limits"] = json!([{ "actions": actions }]);
    });
}
