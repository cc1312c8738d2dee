//! What the host gives the VM as a whole: randomness, its environment, and metrics.

use super::{
    abi::{MetricId, MetricKind, checked},
    seam::host,
};

pub fn random() -> Option<u128> {
    checked("give random bytes", host().random())
}

/// One of the `environment_variables` in the VM's config. An empty value counts as missing.
pub fn environment_variable(name: &str) -> Option<String> {
    let all = String::from_utf8(checked("read the environment", host().environment())?).ok()?;
    let value = all.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn define_metric(kind: MetricKind, name: &str) -> Option<MetricId> {
    checked("define a metric", host().define_metric(kind, name))
}

pub fn add_to_metric(metric: MetricId, amount: i64) {
    checked("add to a metric", host().add_to_metric(metric, amount));
}
