//! Fetches stored values once their sizes are known to fit.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

use futures_util::future::join_all;
use redis::{FromRedisValue, ParsingError, Value};

use super::Room;
use crate::{Error, Result};

/// What a first read says of a value.
#[derive(Clone)]
pub enum Stored {
    Inline(Vec<u8>),
    Size(usize),
}

impl Stored {
    pub fn size(&self) -> usize {
        match self {
            Self::Inline(value) => value.len(),
            Self::Size(size) => *size,
        }
    }
}

impl FromRedisValue for Stored {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        match value {
            Value::BulkString(value) => Ok(Self::Inline(value)),
            size => usize::from_redis_value(size).map(Self::Size),
        }
    }
}

/// The value at each place, or [`Error::no_room`]. The smallest get room first. `get` is called at
/// most once for a place, with its size, and gives `None` if the value has gone meanwhile.
pub async fn fetch<P: Clone + Eq + Hash, F>(
    room: &Room,
    wanted: Vec<(P, Stored)>,
    get: impl Fn(P, usize) -> F,
) -> Vec<Result<Option<Vec<u8>>>>
where
    F: Future<Output = Result<Option<Vec<u8>>>>,
{
    let mut by_size: Vec<_> = wanted.iter().map(|(_, stored)| stored.size()).zip(0..).collect();
    by_size.sort_unstable();
    let mut fits = vec![false; wanted.len()];
    for (size, index) in by_size {
        fits[index] = room.take(size);
    }

    let (mut values, mut missing, mut places) = (HashMap::new(), HashSet::new(), Vec::new());
    for ((place, stored), fits) in wanted.into_iter().zip(fits) {
        places.push(fits.then(|| place.clone()));
        match stored {
            Stored::Inline(value) => drop(values.insert(place, Ok(Some(value)))),
            Stored::Size(size) if fits => drop(missing.insert((place, size))),
            Stored::Size(_) => {}
        }
    }
    let missing = Vec::from_iter(missing.into_iter().filter(|(at, _)| !values.contains_key(at)));
    let fetching = Vec::from_iter(missing.iter().map(|(place, size)| get(place.clone(), *size)));
    let fetched = join_all(fetching).await;
    values.extend(missing.into_iter().map(|(place, _)| place).zip(fetched));

    let value = |place: Option<P>| values.get(&place?).cloned();
    places.into_iter().map(|place| value(place).unwrap_or(Err(Error::no_room()))).collect()
}
