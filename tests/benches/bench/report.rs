//! Prints results as Markdown tables.

use crate::{
    contestant::Proxy,
    paths::{Measure, Row, Target},
    race::{ROUNDS, Results, Round, distinct, median},
};

pub fn heading(columns: &str) {
    println!("\n| {columns} |\n|{}", "---|".repeat(columns.split('|').count()));
}

pub fn met(is_met: bool) -> &'static str {
    if is_met { "yes" } else { "**no**" }
}

/// Rounded, with commas between the thousands.
pub fn whole(number: f64) -> String {
    match number.round() as u64 {
        small @ ..1000 => small.to_string(),
        large => format!("{},{:03}", whole((large / 1000) as f64), large % 1000),
    }
}

pub fn name_of(proxy: Proxy) -> &'static str {
    match proxy {
        Proxy::Bare => "bare Envoy",
        Proxy::EmptyFilter => "empty filter",
        Proxy::LocalRateLimit => "`local_ratelimit`",
        Proxy::Cells(_) => "a plain `cell`",
        Proxy::Limitador([_]) => "Limitador",
        Proxy::Limitador(_) => "Limitador, three limits",
        Proxy::LimitadorCached(_) => "Limitador, `redis_cached`",
        _ => "Weir",
    }
}

pub fn paths(rows: &[Row], results: &Results) {
    heading("Path | Measure | Against | Measured (range) | Target | Met");
    for row in rows {
        row.targets.iter().for_each(|&target| print_target(row, target, results));
    }
    heading(
        "Path | req/s | Of bare | p50 ms | p99 ms | CPU µs | Envoy | Service | Redis | Postgres",
    );
    for load in distinct(rows.iter().map(|row| row.load)) {
        let rows: Vec<_> = rows.iter().filter(|row| row.load == load).collect();
        let weir = rows.iter().map(|row| (row.title.to_owned(), row.proxy));
        let others = distinct(rows.iter().flat_map(|row| row.proxies()));
        let others = others.into_iter().filter(|proxy| !proxy.is_weir());
        for (title, proxy) in
            weir.chain(others.map(|proxy| (format!("↳ {}", name_of(proxy)), proxy)))
        {
            let of_bare = results.throughput(load, proxy, Proxy::Bare);
            print_figures(&title, of_bare, results.of(load, proxy));
        }
    }
}

fn print_target(row: &Row, Target(measure, bound, other): Target, results: &Results) {
    let ratio = |round: usize| {
        let [own, other, bare] =
            [row.proxy, other, Proxy::Bare].map(|proxy| results.of(row.load, proxy)[round]);
        let added = |figure: fn(Round) -> f64| {
            (figure(own) - figure(bare)) / (figure(other) - figure(bare))
        };
        match measure {
            Measure::Throughput => own.sample.per_second / other.sample.per_second,
            Measure::P99 => own.sample.p99 / other.sample.p99,
            Measure::AddedLatency => added(|round| round.sample.p50),
            Measure::AddedCpu => added(|round| round.cpu.iter().sum()),
        }
    };
    let mut ratios: Vec<_> = (0..ROUNDS).map(ratio).collect();
    ratios.sort_by(f64::total_cmp);
    let (least, most, ratio) = (ratios[0], ratios[ratios.len() - 1], median(ratios));
    let (what, sign, is_met) = match measure {
        Measure::Throughput => ("throughput", '≥', ratio >= bound),
        Measure::P99 => ("p99", '≤', ratio <= bound),
        Measure::AddedLatency => ("added latency", '≤', ratio <= bound),
        Measure::AddedCpu => ("added CPU", '≤', ratio <= bound),
    };
    let (title, other, met) = (row.title, name_of(other), met(is_met));
    println!(
        "| {title} | {what} | {other} | {ratio:.2}x ({least:.2}–{most:.2}) | {sign} {bound}x | {met} |"
    );
}

fn print_figures(title: &str, of_bare: f64, rounds: &[Round]) {
    let middle = |figure: &dyn Fn(&Round) -> f64| median(rounds.iter().map(figure));
    let per_second = whole(middle(&|round| round.sample.per_second));
    let p50 = middle(&|round| round.sample.p50) / 1000.0;
    let p99 = middle(&|round| round.sample.p99) / 1000.0;
    let cpu = middle(&|round| round.cpu.iter().sum());
    let parts = [0, 1, 2, 3].map(|part| match middle(&|round| round.cpu[part]) {
        ..0.5 => String::new(),
        micros => format!("{micros:.1}"),
    });
    let parts = parts.join(" | ");
    println!(
        "| {title} | {per_second} | {of_bare:.2} | {p50:.2} | {p99:.2} | {cpu:.0} | {parts} |"
    );
}
