//! The page as one document, made of the files in `cli/web`.

use base64::prelude::{BASE64_STANDARD, Engine};
use ubdiag_protocol::trust::digest;

macro_rules! assets {
    ($($name:literal),+) => { [$(include_str!(concat!("../../web/", $name))),+] };
}

/// The one that starts the page comes last.
const MODULES: [&str; 16] = assets![
    "dom.js",
    "units.js",
    "route.js",
    "data.js",
    "table.js",
    "charts.js",
    "heat.js",
    "flame.js",
    "header.js",
    "views/overview.js",
    "views/points.js",
    "views/requests.js",
    "views/nodes.js",
    "views/memory.js",
    "views/profile.js",
    "app.js"
];

/// With `answers`, a JSON object, it is a report, and may not use the network at all.
pub fn document(answers: Option<&str>) -> String {
    let [shell, chart_style, own_style, charts, licence] =
        assets!["index.html", "vendor/uPlot.min.css", "style.css", "vendor/uPlot.iife.min.js", "vendor/uPlot.LICENSE"];
    let (style, modules) = (format!("{chart_style}{own_style}"), MODULES.map(unwrap_module).concat());
    let script = format!("/* uPlot: {licence}*/{charts};\n{modules}");
    let [style_hash, script_hash] = [&style, &script].map(|text| BASE64_STANDARD.encode(digest(text.as_bytes())));
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; img-src data:; \
         connect-src '{}'; base-uri 'none'; form-action 'none'",
        if answers.is_some() { "none" } else { "self" }
    );
    // In JSON a `<` can only be within a string, and without any, no name can end the element.
    let answers = answers.unwrap_or("null").replace('<', "\\u003c");
    let head = format!(
        "<meta http-equiv=\"Content-Security-Policy\" content=\"{policy}\">\n<style>{style}</style>\n\
         <script type=\"application/json\" id=\"answers\">{answers}</script>\n<script type=\"module\">{script}</script>\n</head>"
    );
    shell.replacen("</head>", &head, 1)
}

/// One file cannot hold several modules, so they share one scope: imports go, and top-level names must be unique.
fn unwrap_module(source: &str) -> String {
    source.rsplit(".js\";\n").next().unwrap_or(source).replace("\nexport ", "\n")
}
