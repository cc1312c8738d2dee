//! Splits a batch into groups that run side by side.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::Result;

/// `run` gives one output for each item of its group. They come back in the order of `items`, and
/// if a group fails, each of its items gets the error.
pub async fn in_groups<I, K: Ord, O, F>(
    items: impl IntoIterator<Item = I>,
    group_of: impl Fn(&I) -> K,
    run: impl Fn(K, Vec<I>) -> F,
) -> Vec<Result<O>>
where
    F: Future<Output = Result<Vec<O>>>,
{
    let mut groups: BTreeMap<K, (Vec<usize>, Vec<I>)> = BTreeMap::new();
    for (index, item) in items.into_iter().enumerate() {
        groups.entry(group_of(&item)).or_default().extend([(index, item)]);
    }
    let (indexes, calls): (Vec<_>, Vec<_>) =
        groups.into_iter().map(|(key, (indexes, items))| (indexes, run(key, items))).unzip();
    let mut outputs = Vec::new();
    for (indexes, result) in indexes.into_iter().zip(join_all(calls).await) {
        match result {
            Ok(own) => outputs.extend(indexes.into_iter().zip(own.into_iter().map(Ok))),
            Err(error) => outputs.extend(indexes.into_iter().map(|at| (at, Err(error.clone())))),
        }
    }
    outputs.sort_by_key(|(index, _)| *index);
    outputs.into_iter().map(|(_, output)| output).collect()
}
