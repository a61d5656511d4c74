//! The web page that `trainctl dashboard` serves and `trainctl report` writes as one file.
//!
//! The page is an empty frame that its scripts, in `web/`, fill from JSON. The dashboard's page fetches that JSON, and
//! a report has it embedded. [`run`] gathers it for one run, with [`series`] for the curves and [`marks`] for the events
//! on them. [`log_search`] finds lines of the log.
//!
//! The JSON has text from jobs and from other users. So the scripts put text into the page only as text nodes, and give
//! the chart library nothing but numbers. The content security policy is a second line of defence.

pub mod log_search;
mod marks;
pub mod run;
mod series;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::digest;

use crate::store::SecretHash;
use crate::text;

/// The chart library, which `build.rs` takes from its crate.
pub const PLOTLY: &str = include_str!(concat!(env!("OUT_DIR"), "/plotly.js"));
/// The content security policy, apart from which scripts may run.
const BASE_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'";
/// The page's own scripts, joined so that they share one scope.
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("web/elements.js"),
    include_str!("web/chart.js"),
    include_str!("web/axes.js"),
    include_str!("web/curves.js"),
    include_str!("web/devices.js"),
    include_str!("web/history.js"),
    include_str!("web/log.js"),
    include_str!("web/sources.js"),
    include_str!("web/main.js"),
);

/// Makes text from a job fit to be shown to others: without the run's secrets, colour codes or control characters.
pub struct Cleaner(pub Vec<SecretHash>);

impl Cleaner {
    pub fn clean(&self, text: &str) -> String {
        let text = text::without_colours(text);
        text::printable(&String::from_utf8_lossy(&SecretHash::hide(&self.0, text.as_bytes()))).into_owned()
    }
}

/// The dashboard's page, which loads the chart library from `library_path` and its data from the same server.
pub fn for_dashboard(library_path: &str) -> String {
    let sources = format!("script-src 'self' {}; connect-src 'self'", hash_source(SCRIPT));
    frame(&sources, &format!(r#"<script src="{library_path}" defer></script>"#))
}

/// A page that needs nothing else. `runs` has the JSON of a [`run::RunPage`] for each run.
pub fn as_one_file(runs: &[String]) -> String {
    // Without a `<`, nothing in the JSON can end its element.
    let data = format!("[{}]", runs.join(",")).replace('<', "\\u003c");
    let sources = format!("script-src {} {}", hash_source(PLOTLY), hash_source(SCRIPT));
    let scripts = format!(r#"<script id="report" type="application/json">{data}</script><script>{PLOTLY}</script>"#);
    frame(&sources, &scripts)
}

/// What a content security policy needs in order to allow this script and no other.
fn hash_source(script: &str) -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(digest::digest(&digest::SHA256, script.as_bytes())))
}

/// Neither argument is escaped, so neither may hold text from a job or a user.
fn frame(allowed_sources: &str, other_scripts: &str) -> String {
    let style = include_str!("web/style.css");
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{BASE_POLICY}; {allowed_sources}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>trainctl</title>
<style>{style}</style>
</head>
<body>
<noscript><p>This page needs JavaScript. `trainctl report --json` has the same figures.</p></noscript>
{other_scripts}<script>{SCRIPT}</script>
</body>
</html>
"#
    )
}
