//! Renders a report as one self-contained HTML page. The page has no script, and is forbidden to load anything.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::data::{IncidentReport, Report};
use super::events::EventLine;
use super::plot::{self, Plot, Quantity};
use super::time_accounting::{TimeAccounting, TimeCategory};
use crate::text;

/// The bar of the time breakdown shows the periods in order up to this many, and only each category's total beyond it.
const MAX_BAR_SEGMENTS: usize = 2000;

/// The run's current state, for the top of the page.
pub struct Header {
    pub headline: String,
    pub highlight: Highlight,
    pub rows: Vec<HeaderRow>,
}

/// One row of the summary at the top of the page.
pub struct HeaderRow {
    pub label: &'static str,
    pub value: String,
    pub highlight: Highlight,
}

/// The colour of a piece of text.
#[derive(Clone, Copy)]
pub enum Highlight {
    Plain,
    Good,
    Caution,
    Bad,
}

impl Highlight {
    fn css_class(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Good => "good",
            Self::Caution => "caution",
            Self::Bad => "bad",
        }
    }
}

/// Returns the page's HTML, with every time written by `format_time`.
pub fn render<S>(
    report: &Report<S>,
    header: &Header,
    events: &[EventLine],
    format_time: fn(Timestamp) -> String,
) -> Result<String> {
    let knows_tokens =
        report.attempts.iter().all(|attempt| attempt.tokens_per_step.is_some() || attempt.seconds_per_step.is_empty());
    let (throughput, throughput_title) = if knows_tokens {
        (Quantity::TokensPerSecond, "Tokens per second")
    } else {
        (Quantity::StepsPerSecond, "Steps per second")
    };
    let plot_of = |quantity| Plot { attempts: &report.attempts, checkpoints: &report.checkpoints, quantity }.svg();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (clean(&header.headline)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 class=(header.highlight.css_class()) { (clean(&header.headline)) }
                p.faint { "As of " (format_time(report.made_at)) }
                dl {
                    @for row in &header.rows {
                        dt { (row.label) } dd class=(row.highlight.css_class()) { (clean(&row.value)) }
                    }
                }
                h2 { "Loss by step" }
                (figure(plot_of(Quantity::Loss)?, "No loss was found in the logs."))
                (loss_legend())
                h2 { (throughput_title) }
                (figure(plot_of(throughput)?, "Too few steps were seen to measure the throughput."))
                h2 { "Where the time went" }
                (time_breakdown(&report.time_accounting))
                h2 { "Incidents" }
                @for incident in &report.incidents { (incident_section(incident, &format_time(incident.at))) }
                @if report.incidents.is_empty() { p.faint { "None." } }
                h2 { "Events" }
                table.events {
                    @for line in events {
                        tr.caution[line.is_an_incident] {
                            td.faint { (format_time(line.at)) }
                            td { (clean(&line.text)) }
                        }
                    }
                }
            }
        }
    };
    Ok(page.into_string())
}

/// Removes the colour codes and control characters from text that may come from the job.
fn clean(text: &str) -> String {
    text::printable(&text::without_colours(text)).into_owned()
}

fn figure(svg: Option<String>, placeholder: &str) -> Markup {
    match svg {
        Some(svg) => html! { figure { (PreEscaped(svg)) } },
        None => html! { p.faint { (placeholder) } },
    }
}

fn loss_legend() -> Markup {
    let entries = [
        ("━", plot::KEPT, "training"),
        ("━", plot::REDONE, "trained, then lost"),
        ("●", plot::VALIDATION, "validation"),
        ("▲", plot::CHECKPOINT, "checkpoint"),
        ("┆", plot::RESTART, "an attempt resumes"),
        ("✕", plot::NAN, "NaN"),
    ];
    html! {
        p.legend {
            @for (symbol, RGBColor(red, green, blue), meaning) in entries {
                span { b style={ "color: rgb(" (red) "," (green) "," (blue) ")" } { (symbol) } " " (meaning) }
            }
        }
    }
}

fn time_breakdown(accounting: &TimeAccounting) -> Markup {
    let percent = |seconds: f64| 100.0 * seconds / accounting.total_seconds.max(f64::MIN_POSITIVE);
    let segments = if accounting.periods.len() <= MAX_BAR_SEGMENTS {
        accounting.periods.clone()
    } else {
        accounting.seconds.clone().into_iter().collect()
    };
    html! {
        @if let Some(goodput) = accounting.goodput {
            p {
                strong { (format!("{:.1}%", 100.0 * goodput)) }
                " of the time that the run was not stopped went into steps that were kept."
            }
        }
        div.bar {
            @for (category, seconds) in segments {
                span
                    class=(css_class_of(category))
                    style=(format!("width: {:.4}%", percent(seconds)))
                    title={ (category) ", " (duration(seconds)) } {}
            }
        }
        table.breakdown {
            @for (category, seconds) in &accounting.seconds {
                tr.faint[*seconds == 0.0] {
                    td { i class=(css_class_of(*category)) {} (category) }
                    td { (duration(*seconds)) }
                    td { (format!("{:.1}%", percent(*seconds))) }
                }
            }
            tr.total { td { "total" } td { (duration(accounting.total_seconds)) } td {} }
        }
        @if let Some(advice) = &accounting.advice { p { (advice) } }
    }
}

fn css_class_of(category: TimeCategory) -> String {
    category.to_string().replace(' ', "-")
}

fn duration(seconds: f64) -> String {
    text::format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

fn incident_section(incident: &IncidentReport, time: &str) -> Markup {
    html! {
        section.incident {
            h3 {
                (incident.class.as_ref().map_or("warning".to_owned(), |class| clean(&class.to_string()))) " "
                span.faint { "attempt " (incident.attempt) ", " (time) }
            }
            p { (clean(&incident.text)) }
            @if !incident.evidence.is_empty() { pre { (clean(&incident.evidence.join("\n"))) } }
            @if let Some(remedy) = &incident.remedy { p { (clean(remedy)) } }
        }
    }
}
