//! The health check that ejects a lost replica of the service, and `weir render health-check`,
//! which gives it to Istio's proxies.

use super::{
    envoy_filter::{ConfigPatch, Context, EnvoyFilter, Metadata, Operation},
    host_port::HostPort,
    parts,
    proxies::Proxies,
};
use crate::envoy::{
    cluster::Cluster,
    duration::Seconds,
    health_check::{Codec, CommonLbConfig, HealthCheck, HttpHealthCheck, Percent},
};

/// Together they bound how long a frozen replica is still used.
const INTERVAL: Seconds = Seconds(0.2);
const TIMEOUT: Seconds = Seconds(0.3);

#[derive(clap::Args)]
pub struct Args {
    /// The Kubernetes namespace of the guarded pods, be they workloads or gateways. With no further
    /// choice, the check is for all of them but waypoints.
    #[arg(long, short, value_name = "NAME")]
    namespace: String,
    #[command(flatten)]
    proxies: Proxies,
    /// The Kubernetes service of `weir serve`, by its full name.
    #[arg(long, value_name = "HOST:PORT", default_value = parts::ISTIO_SERVICE)]
    service: HostPort,
}

/// Health checks run on Envoy's main thread. Outlier detection would count the callouts that time
/// out on a busy worker, and so eject a sound replica in a flood.
pub fn add_to(cluster: Cluster, codec: Codec) -> Cluster {
    let check = HealthCheck {
        interval: INTERVAL,
        no_traffic_interval: INTERVAL,
        timeout: TIMEOUT,
        unhealthy_threshold: 1,
        healthy_threshold: 1,
        // `/readyz` would ping the stores for each check, and be slow whenever one of them is.
        http_health_check: HttpHealthCheck {
            host: "weir",
            path: "/healthz?stores",
            codec_client_type: codec,
        },
    };
    Cluster {
        health_checks: Some([check]),
        // When every replica fails, all are used. The default of 50% would also bring two lost
        // replicas back beside a sound third.
        common_lb_config: Some(CommonLbConfig { healthy_panic_threshold: Percent { value: 1 } }),
        // A replica that is shutting down leaves discovery while it still passes the check.
        ignore_health_on_host_removal: Some(true),
        ..cluster
    }
}

/// Istio appends to a list that it merges, and Envoy refuses a cluster with two health checks. So
/// this is no part of `weir render istio`, of which one proxy may have several. Its name is fixed,
/// and it stays in its namespace even if that is the mesh's root, so no proxy gets it twice.
pub fn for_istio(args: &Args) -> EnvoyFilter {
    let waypoint = args.proxies.waypoint.as_ref().map_or_default(|name| ["-", name].concat());
    let name = format!("{}-{}-health-check{waypoint}", args.service.host, args.service.port);
    let check = add_to(Cluster::default(), Codec::Http2);
    let patch = ConfigPatch::new(Context::Any, Operation::Merge, check)
        .in_cluster(args.service.istio_cluster())
        .in_namespace(&args.namespace);
    EnvoyFilter::new(Metadata::new(&name, &args.namespace), args.proxies.target(), vec![patch])
}
