//! A `HOST:PORT` argument.

use std::{net::IpAddr, str::FromStr};

use crate::envoy::{
    address::Address,
    cluster::{Cluster, Discovery, DnsLookupFamily},
};

#[derive(Clone)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl HostPort {
    pub fn loopback(port: u16) -> Self {
        Self { host: "127.0.0.1".to_owned(), port }
    }

    pub fn address(&self) -> Address {
        Address::socket(&self.host, self.port)
    }

    pub fn is_name(&self) -> bool {
        self.host.parse::<IpAddr>().is_err()
    }

    /// The cluster that Istio makes for this Kubernetes service.
    /// Istio matches nothing by a Service's short name.
    pub fn ensure_full_name(&self, flag: &str) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.host.contains('.'),
            "{flag}: expected a full name, such as {}.NAMESPACE.svc.cluster.local",
            self.host
        );
        Ok(())
    }

    pub fn istio_cluster(&self) -> String {
        format!("outbound|{}||{}", self.port, self.host)
    }
}

/// The cluster that `make` gives for these hosts, which looks their names up if they have any.
pub fn cluster_of(hosts: &[HostPort], make: impl FnOnce(Vec<Address>) -> Cluster) -> Cluster {
    let dns = Discovery::StrictDns { dns_lookup_family: DnsLookupFamily::V4Preferred };
    let discovery = hosts.iter().any(HostPort::is_name).then_some(dns);
    Cluster { discovery, ..make(hosts.iter().map(HostPort::address).collect()) }
}

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = parts.ok_or("expected HOST:PORT")?;
        Ok(Self { host: host.trim_matches(['[', ']']).to_owned(), port })
    }
}
