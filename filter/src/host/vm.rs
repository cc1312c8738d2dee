//! What the host gives the VM as a whole: randomness, its environment, and counters.

use super::{
    abi::{CounterId, checked},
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

pub fn define_counter(name: &str) -> Option<CounterId> {
    checked("define a counter", host().define_counter(name))
}

pub fn add_to_counter(counter: CounterId, amount: u64) {
    checked("add to a counter", host().add_to_counter(counter, amount));
}
