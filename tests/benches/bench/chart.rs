//! Draws throughput, as a share of bare Envoy's, for the paths that have a target.

use std::fs;

use weir_tests::tools;

use crate::{
    contestant::Proxy,
    paths::Row,
    race::{Results, distinct},
    report::name_of,
};

const LEFT: f64 = 270.0;
const WIDEST: f64 = 370.0;
const BAR: f64 = 16.0;

pub fn write(rows: &[Row], results: &Results) {
    let bars = |row: &Row| {
        let proxies = distinct(row.proxies())
            .into_iter()
            .filter(|&proxy| proxy == row.proxy || !proxy.is_weir() && proxy != Proxy::Bare);
        proxies.map(|proxy| (proxy, results.throughput(row.load, proxy, Proxy::Bare))).collect()
    };
    let rows = rows.iter().filter(|row| !row.targets.is_empty());
    let groups: Vec<(_, Vec<_>)> =
        rows.map(|row| (row.title.replace('`', ""), bars(row))).collect();
    let ratios = groups.iter().flat_map(|(_, bars)| bars).map(|(_, ratio)| *ratio);
    let unit = WIDEST / ratios.fold(1.0, f64::max);

    let (mut shapes, mut top) = (String::new(), 60.0);
    for (title, bars) in groups {
        shapes += &text(LEFT - 10.0, top + 12.0, "end", &title);
        for (proxy, ratio) in bars {
            let (width, colour) =
                (ratio * unit, if proxy.is_weir() { "#1f6feb" } else { "#afb8c1" });
            shapes += &format!(
                "<rect x='{LEFT}' y='{top}' width='{width:.0}' height='{BAR}' fill='{colour}'/>\n"
            );
            let name = if proxy.is_weir() { "Weir" } else { name_of(proxy) };
            let label = format!("{ratio:.2} {}", name.replace('`', ""));
            shapes += &text(LEFT + width + 6.0, top + 12.0, "start", &label);
            top += BAR + 2.0;
        }
        top += 10.0;
    }
    let bare = (LEFT + unit).round();
    let svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='740' height='{top}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='16' y='24' font-size='15' font-weight='bold'>\
         Throughput, relative to bare Envoy under the same load</text>\n\
         <path d='M{bare} 54V{top}' stroke='#d0d7de'/>\n{}{shapes}</svg>\n",
        text(bare, 48.0, "middle", "bare Envoy"),
    );
    let path = tools::repository().join("target/performance.svg");
    fs::write(&path, svg).unwrap();
    eprintln!("wrote {}", path.display());
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y}' text-anchor='{anchor}'>{words}</text>\n")
}
