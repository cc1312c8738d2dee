//! `weir render reporter`.

use weir_core::idempotency::{REPORT_HEADER, REPORT_REQUEST_HEADER};

use super::{
    envoy_filter::{ConfigPatch, Context, EnvoyFilter, ListenerMatch, Metadata, Operation, Target},
    parts,
};
use crate::{
    envoy::{
        any::Extension,
        http_filters::{HttpFilter, Mutation},
        matcher::{
            ExtensionWithMatcher, FieldMatcher, Matcher, OnMatch, Predicate, RequestHeaderInput,
            SkipFilter, StringMatcher,
        },
    },
    files::pair,
};

#[derive(clap::Args)]
pub struct Args {
    /// The Kubernetes namespace of the backend's pods. With it, the output is an EnvoyFilter.
    #[arg(long, short, value_name = "NAME", requires = "selector")]
    namespace: Option<String>,
    /// A label of those pods. May be repeated.
    #[arg(long, short = 'l', value_name = "LABEL=VALUE", value_parser = pair, requires = "namespace")]
    selector: Vec<(String, String)>,
    /// The EnvoyFilter's name.
    #[arg(long, default_value = "weir-reporter")]
    name: String,
}

/// `None` unless the arguments name pods.
pub fn for_istio(args: &Args) -> Option<EnvoyFilter> {
    let metadata = Metadata::new(&args.name, args.namespace.as_ref()?);
    let patch = ConfigPatch::new(Context::SidecarInbound, Operation::InsertFirst, filter())
        .in_listeners(ListenerMatch::default().at_connection_manager());
    Some(EnvoyFilter::new(metadata, Target::Labels(&args.selector), vec![patch]))
}

/// The filter with which a backend's sidecar tells Weir how a keyed request ended. It turns that
/// sidecar's retries off for the request too, and leaves all other requests alone.
pub fn filter() -> HttpFilter {
    let wants_report = Predicate::SinglePredicate {
        input: Extension::new("header", RequestHeaderInput { header_name: REPORT_REQUEST_HEADER }),
        value_match: StringMatcher { exact: "true" },
    };
    let skip_others = FieldMatcher {
        predicate: Predicate::NotMatcher(wants_report.into()),
        on_match: OnMatch { action: Extension::new("skip", SkipFilter {}) },
    };
    let extension_config = parts::header_mutation(
        vec![Mutation::set("x-envoy-max-retries", "0"), Mutation::Remove(REPORT_REQUEST_HEADER)],
        Mutation::set(REPORT_HEADER, &parts::outcome_format("%REQ(x-envoy-original-url):8%")),
    );
    let xds_matcher = Matcher::MatcherList { matchers: vec![skip_others] };
    HttpFilter::new("weir-reporter", ExtensionWithMatcher { extension_config, xds_matcher })
}
