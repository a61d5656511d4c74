//! The report as one page. It has no script, and may load nothing.

use std::time::Duration;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::plot::{self, Plot};
use super::{AttemptReport, IncidentReport, Report};
use crate::cli::output::{self, Tone};
use crate::report::events::Line;
use crate::report::time_accounting::{TimeAccounting, Use};
use crate::text;

const MOST_STRETCHES: usize = 2000;

pub fn render(report: &Report, story: &[Line]) -> Result<String> {
    let status = &report.status;
    let in_tokens = report.attempts.iter().all(|one| one.tokens_per_step.is_some() || one.seconds_per_step.is_empty());
    let throughput = |one: &AttemptReport| {
        let each = one.tokens_per_step.filter(|_| in_tokens).unwrap_or(1) as f64;
        one.seconds_per_step.iter().map(|(step, seconds)| (*step, each / seconds)).collect()
    };
    let loss = Plot { report, line: &|one| one.loss.clone(), is_of_the_loss: true }.svg()?;
    let throughput = Plot { report, line: &throughput, is_of_the_loss: false }.svg()?;
    let tone = |tone| match tone {
        Tone::Good => "good",
        Tone::Caution => "caution",
        Tone::Bad => "bad",
        Tone::Plain | Tone::Faint => "plain",
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (clean(&status.headline())) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 class=(tone(status.tone())) { (clean(&status.headline())) }
                p.faint { "As of " (output::local_time(report.made_at)) }
                dl {
                    @for (label, value, its_tone) in status.vitals().into_iter().chain(status.warnings()) {
                        dt { (label) } dd class=(tone(its_tone)) { (clean(&value)) }
                    }
                }
                h2 { "Loss by step" }
                (figure(loss, "The logs have no loss."))
                p.legend {
                    (key("━", plot::KEPT, "training")) (key("━", plot::REDONE, "trained, then lost"))
                    (key("●", plot::VALIDATION, "validation")) (key("▲", plot::CHECKPOINT, "checkpoint"))
                    (key("┆", plot::RESTART, "an attempt resumes")) (key("✕", plot::NAN, "NaN"))
                }
                h2 { (if in_tokens { "Tokens a second" } else { "Steps a second" }) }
                (figure(throughput, "Too few steps were seen to tell."))
                h2 { "Where the time went" }
                (ledger(&report.ledger))
                h2 { "Incidents" }
                @for one in &report.incidents { (incident(one)) }
                @if report.incidents.is_empty() { p.faint { "None." } }
                h2 { "Events" }
                table.story {
                    @for line in story {
                        tr.caution[line.is_an_incident] { td.faint { (output::local_time(line.at)) } td { (clean(&line.text)) } }
                    }
                }
            }
        }
    };
    Ok(page.into_string())
}

fn clean(text: &str) -> String {
    text::printable(&text::without_colours(text)).into_owned()
}

fn key(sign: &str, RGBColor(red, green, blue): RGBColor, meaning: &str) -> Markup {
    html! { span { b style={ "color: rgb(" (red) "," (green) "," (blue) ")" } { (sign) } " " (meaning) } }
}

fn figure(svg: Option<String>, otherwise: &str) -> Markup {
    html! { @if let Some(svg) = svg { figure { (PreEscaped(svg)) } } @else { p.faint { (otherwise) } } }
}

fn ledger(ledger: &TimeAccounting) -> Markup {
    let span = |seconds| text::span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let class = |on: &Use| on.to_string().replace(' ', "-");
    let percent = |seconds: f64| 100.0 * seconds / ledger.total_seconds.max(f64::MIN_POSITIVE);
    let in_order = ledger.stretches.len() <= MOST_STRETCHES;
    let parts = if in_order { ledger.stretches.clone() } else { ledger.seconds.clone().into_iter().collect() };
    html! {
        @if let Some(share) = ledger.effective_share {
            p { strong { (format!("{:.1}%", 100.0 * share)) } " of the time that the run was not stopped went into steps that were kept." }
        }
        div.bar {
            @for (on, seconds) in &parts {
                span class=(class(on)) style=(format!("width: {:.4}%", percent(*seconds))) title={ (on) ", " (span(*seconds)) } {}
            }
        }
        table.ledger {
            @for (on, seconds) in &ledger.seconds {
                tr.faint[*seconds == 0.0] {
                    td { i class=(class(on)) {} (on) } td { (span(*seconds)) } td { (format!("{:.1}%", percent(*seconds))) }
                }
            }
            tr.total { td { "in all" } td { (span(ledger.total_seconds)) } td {} }
        }
        @if let Some(advice) = &ledger.advice { p { (advice) } }
    }
}

fn incident(incident: &IncidentReport) -> Markup {
    html! {
        section.incident {
            h3 {
                (incident.class.as_ref().map_or("warning".to_owned(), |class| clean(&class.to_string()))) " "
                span.faint { "attempt " (incident.attempt) ", " (output::local_time(incident.at)) }
            }
            p { (clean(&incident.text)) }
            @if !incident.evidence.is_empty() { pre { (clean(&incident.evidence.join("\n"))) } }
            @if let Some(remedy) = &incident.remedy { p { (clean(remedy)) } }
        }
    }
}
