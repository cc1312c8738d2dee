//! Puts a refusal in the user's own words, and lets a browser read it.

use serde_json::Value;

use super::Refusal;
use crate::{
    config::Refusals,
    http::{Answer, Headers, Request},
};

const EXPOSED: &str = "retry-after, ratelimit, ratelimit-policy, x-ratelimit-limit, \
                       x-ratelimit-remaining, x-ratelimit-reset";

/// The text before the first `{name}`, that name, and the text after it. Other braces are text.
fn split(template: &str) -> Option<(&str, &str, &str)> {
    template.match_indices('{').find_map(|(start, _)| {
        let rest = template.get(start + 1..)?;
        let length =
            rest.find(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|&it| it > 0)?;
        let (name, rest) = rest.split_at_checked(length)?;
        Some((template.get(..start)?, name, rest.strip_prefix('}')?))
    })
}

pub fn check(mut template: &str) -> Result<(), String> {
    while let Some((_, name, rest)) = split(template) {
        if !matches!(name, "type" | "detail" | "retry_after") {
            return Err(format!(
                "expected {{type}}, {{detail}} or {{retry_after}}, found {{{name}}}"
            ));
        }
        template = rest;
    }
    Ok(())
}

impl Refusal {
    /// Also says whether the user has worded it.
    pub fn worded(&self, refusals: &Refusals, request: &Request) -> (Answer, bool) {
        let (mut answer, mut is_worded) = (self.answer(request.is_grpc()), false);
        let mut template = None;
        for wording in refusals.wordings(self.reason) {
            is_worded = true;
            // A gRPC client reads neither.
            if !request.is_grpc() {
                answer.status = wording.status.unwrap_or(answer.status);
                if let Some((text, media_type)) = &wording.body {
                    template = Some(text);
                    answer.headers.set("content-type", media_type);
                }
            }
            let is_allowed = |name: &str| name != "content-type" || !request.is_grpc();
            for (name, value) in wording.headers.iter().filter(|(name, _)| is_allowed(name)) {
                answer.headers.set(name, self.fill(value, "").replace(char::is_control, " "));
            }
        }
        if let Some(template) = template {
            answer.body = self.fill(template, &answer.headers.media_type()).into();
        }
        allow_origin(&refusals.allow_origins, request, &mut answer.headers);
        (answer, is_worded)
    }

    fn fill(&self, mut template: &str, media_type: &str) -> String {
        let (mut text, is_json) = (String::new(), media_type.ends_with("json"));
        while let Some((before, name, after)) = split(template) {
            let value = match name {
                "type" => self.reason.name().to_owned(),
                "detail" => self.detail.clone(),
                _ => self.retry_seconds().unwrap_or(0).to_string(),
            };
            let unquoted = before.strip_suffix('"').zip(after.strip_prefix('"'));
            let is_number = |(before, after): &(&str, &str)| {
                let is_value = !before.ends_with('\\') && !after.trim_start().starts_with(':');
                is_json && name == "retry_after" && is_value
            };
            let (before, after) = unquoted.filter(is_number).unwrap_or((before, after));
            text.extend([before, &escape(value, media_type)]);
            template = after;
        }
        text + template
    }
}

fn escape(value: String, media_type: &str) -> String {
    if media_type.ends_with("json") {
        let quoted = Value::String(value).to_string();
        quoted.get(1..quoted.len() - 1).unwrap_or_default().to_owned()
    } else if media_type.ends_with("html") || media_type.ends_with("xml") {
        let escape =
            |c: char| if "&<>\"'".contains(c) { format!("&#{};", c as u8) } else { c.into() };
        value.chars().map(escape).collect()
    } else {
        value
    }
}

fn allow_origin(allowed: &[String], request: &Request, headers: &mut Headers) {
    let is_named = |name: &str| allowed.iter().any(|one| one.eq_ignore_ascii_case(name));
    match request.headers.text("origin") {
        Some(origin) if is_named(origin) => {
            headers.set("access-control-allow-origin", origin);
            headers.set("access-control-allow-credentials", "true");
        }
        Some(_) if is_named("*") => headers.set("access-control-allow-origin", "*"),
        _ => return,
    }
    if !headers.has("access-control-expose-headers") {
        headers.add("access-control-expose-headers", EXPOSED);
    }
    headers.add("vary", "origin");
}
