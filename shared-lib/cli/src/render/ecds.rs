//! Delivers the filters through files that Envoy watches, and `weir apply`, which changes those.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use weir_core::{config::Protocol, digest::Hasher};

use super::{
    install::{filter_lists, is_weir, suffix_of},
    parts,
};
use crate::{
    checks::{self, Level, Proxy, Report},
    envoy::{
        any::{Extension, to_json},
        file,
    },
    files::{read_config, read_text},
    output::Output,
};

const PATH_IN_FILTER: &str = "/config_discovery/config_source/path_config_source/path";

#[derive(clap::Args)]
pub struct Args {
    /// The new filter JSON.
    file: PathBuf,
    /// The running Envoy's configuration, as `weir render envoy --ecds` wrote it.
    #[arg(long, value_name = "FILE")]
    to: PathBuf,
}

/// Writes each Weir filter to a file, and leaves a reference in its place.
pub fn move_filters(bootstrap: &mut Value, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    let edition = edition(bootstrap.clone());
    for protocol in [Protocol::Http, Protocol::Mqtt] {
        let filters = filter_lists(bootstrap, protocol).into_iter().flatten();
        for place in
            filters.filter(|filter| is_weir(filter) && filter.get("typed_config").is_some())
        {
            let filter = Extension::deserialize(&*place)?;
            let path =
                std::path::absolute(directory.join(format!("{}.{edition}.json", filter.name)))?;
            publish(&path, &filter)?;
            let source = json!({
                "config_source": { "path_config_source": { "path": path } },
                "type_urls": [place["typed_config"]["@type"]],
            });
            *place = json!({ "name": filter.name, "config_discovery": source });
        }
    }
    // Envoy subscribes to nothing without these.
    for field in ["id", "cluster"]
        .into_iter()
        .filter(|field| bootstrap["node"][field].is_null())
        .collect::<Vec<_>>()
    {
        bootstrap["node"][field] = "envoy".into();
    }
    Ok(())
}

/// Names all of a configuration but its filter JSON. A running Envoy must not be handed a filter
/// that was rendered for another.
fn edition(mut bootstrap: Value) -> String {
    for protocol in [Protocol::Http, Protocol::Mqtt] {
        let filters = filter_lists(&mut bootstrap, protocol).into_iter().flatten();
        for json in filters.filter_map(|it| it.pointer_mut("/typed_config/config/configuration")) {
            json.take();
        }
    }
    bootstrap["static_resources"].sort_all_objects();
    Hasher::new("edition").part(bootstrap["static_resources"].to_string()).finish().to_string()[..8]
        .to_owned()
}

pub fn apply(args: &Args, output: Output) -> Result<()> {
    let ((config, json), mut bootstrap) = (read_config(&args.file)?, file::read(&args.to)?);
    let (mut running, mut filters, mut changed) = (Vec::new(), Vec::new(), BTreeMap::new());
    for protocol in [Protocol::Http, Protocol::Mqtt] {
        let places =
            filter_lists(&mut bootstrap, protocol).into_iter().flatten().filter(|it| is_weir(it));
        for path in places.filter_map(|filter| filter.pointer(PATH_IN_FILTER)?.as_str()) {
            let mut filter = read_filter(Path::new(path)).with_context(|| path.to_owned())?;
            running.push(read_filter(Path::new(path))?);
            if protocol == config.protocol {
                let suffix = suffix_of(&filter.name).unwrap_or_default();
                let json = parts::with_clusters(&json, None, |name| [name, suffix].concat())?;
                filter.typed_config.fields["config"]["configuration"]["value"] = json.into();
                changed.insert(path.to_owned(), filters.len());
            }
            filters.push(filter);
        }
    }
    ensure!(
        !changed.is_empty(),
        "{} takes no such filter from a file; render it with --ecds, and restart Envoy once",
        args.to.display()
    );

    let (mut before, mut report) = (Report::default(), Report::default());
    let old = checks::check_all(&Proxy::in_file(&bootstrap, &running)?, &mut before);
    checks::check_all(&Proxy::in_file(&bootstrap, &filters)?, &mut report);
    report.escalate_since(&before);
    let longest = old.iter().filter_map(parts::max_detach_timeout).max();
    if longest.is_some() && parts::max_detach_timeout(&config) > longest {
        report.add(
            Level::Problem,
            "detach",
            "a longer `detach.timeout` needs longer timeouts in Envoy; render it again",
        );
    }
    report
        .refuse_problems()
        .context("nothing was changed, since Envoy's own configuration must change first")?;
    changed.iter().try_for_each(|(path, &place)| publish(Path::new(path), &filters[place]))?;
    output.fields(&json!({ "applied": Vec::from_iter(changed.keys()) }))
}

fn read_filter(path: &Path) -> Result<Extension> {
    let file: Value = serde_json::from_str(&read_text(path)?)?;
    let filter = Extension::deserialize(&file["resources"][0])?;
    ensure!(
        filter.typed_config.fields["config"]["configuration"].is_object(),
        "expected a Weir filter; render it again"
    );
    Ok(filter)
}

/// Envoy notices only a file that is moved into place, and so never reads half of one.
fn publish(path: &Path, filter: &Extension) -> Result<()> {
    let mut resource = to_json(filter);
    resource["@type"] = "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig".into();
    let draft = path.with_extension(format!("{}.draft", std::process::id()));
    let written = fs::write(&draft, format!("{:#}\n", json!({ "resources": [resource] })));
    written
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}
