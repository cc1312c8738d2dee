//! A message together with its JSON, for checks that search or compare all of it.

use std::ops::Deref;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};
use serde_json::Value;

use super::any::to_json;

#[derive(Serialize)]
#[serde(transparent)]
pub struct WithJson<M> {
    #[serde(skip)]
    message: M,
    json: Value,
}

impl<M> WithJson<M> {
    /// It includes the fields that `M` leaves out.
    pub fn json(&self) -> &Value {
        &self.json
    }
}

impl<M> Deref for WithJson<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.message
    }
}

impl<M: Serialize> From<M> for WithJson<M> {
    fn from(message: M) -> Self {
        Self { json: to_json(&message), message }
    }
}

impl<'de, M: DeserializeOwned> Deserialize<'de> for WithJson<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        Ok(Self { message: M::deserialize(&json).map_err(Error::custom)?, json })
    }
}
