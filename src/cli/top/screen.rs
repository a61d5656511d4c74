//! Lays out and draws the pages of `trainctl top`.

use std::time::{Duration, Instant};

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Axis, Block, Borders, Chart, Dataset, GraphType, Paragraph, Wrap};

use super::sources::{HistoryPanes, RunPanes, TonedLine, Update};
use crate::cli::output::Tone;
use crate::report::curve::bounds;
use crate::text;

const KEY_HELP: &str = "q quit  s status  p plots  e events  l log";
/// How long an error stays on the screen. Even the slowest source repeats a lasting error within this time.
const ERROR_DISPLAY_TIME: Duration = Duration::from_secs(7);
/// The overview keeps this many status rows at the top, however little space it has.
const ESSENTIAL_ROWS: usize = 3;

/// What the screen shows below the headline: an overview, or one of its parts at full size.
#[derive(Clone, Copy, PartialEq)]
pub enum Page {
    Overview,
    Status,
    Plots,
    Events,
    Log,
}

impl Page {
    /// The page to show after the key for `chosen` is pressed. Pressing it again returns to the overview.
    pub fn toggle(self, chosen: Self) -> Self {
        if self == chosen { Self::Overview } else { chosen }
    }
}

/// The latest update from each source.
#[derive(Default)]
pub struct Dashboard {
    /// `None` until the run has been read once.
    run: Option<RunPanes>,
    history: HistoryPanes,
    devices: Vec<TonedLine>,
    checkpoints: Vec<TonedLine>,
    /// The latest error from any source, and when it arrived.
    error: Option<(String, Instant)>,
}

/// A label, a value, and the value's colour.
type StatusRow<'a> = (&'a str, &'a str, Tone);

/// The data of one chart.
struct Series<'a> {
    title: &'a str,
    /// The suffix of the latest value, which is shown after the title.
    unit: &'a str,
    line: &'a [(f64, f64)],
    dots: &'a [(f64, f64)],
}

impl Dashboard {
    pub fn apply(&mut self, update: Update) {
        self.error.take_if(|(_, arrived)| arrived.elapsed() >= ERROR_DISPLAY_TIME);
        match update {
            Update::Run(run) => self.run = Some(run),
            Update::History(history) => self.history = history,
            Update::Devices(devices) => self.devices = devices,
            Update::Checkpoints(checkpoints) => self.checkpoints = checkpoints,
            Update::Error(message) => self.error = Some((message, Instant::now())),
        }
    }

    /// The rows of `trainctl status`, below the latest error if there is one.
    fn status_rows<'a>(&'a self, run: &'a RunPanes) -> Vec<StatusRow<'a>> {
        let mut rows = Vec::new();
        if let Some((message, _)) = &self.error {
            rows.push(("error", message.as_str(), Tone::Bad));
        }
        rows.extend(run.status_rows.iter().map(|(label, value, tone)| (*label, value.as_str(), *tone)));
        rows
    }
}

pub fn draw(frame: &mut Frame, dashboard: &Dashboard, page: Page) {
    let [head, body] = Layout::vertical([Length(1), Fill(1)]).areas(frame.area());
    let Some(run) = &dashboard.run else {
        let placeholder = match &dashboard.error {
            Some((message, _)) => styled(message, Tone::Bad),
            None => "Loading...".into(),
        };
        frame.render_widget(placeholder, head);
        return;
    };
    draw_headline(frame, head, &run.headline);
    match page {
        Page::Overview => draw_overview(frame, body, dashboard, run),
        Page::Status => {
            frame.render_widget(status_table(&dashboard.status_rows(run)).wrap(Wrap { trim: false }), body);
        }
        Page::Plots => draw_plots(frame, Layout::vertical([Fill(3), Fill(2)]).areas(body), &dashboard.history),
        Page::Events => draw_tail(frame, body, "events", &dashboard.history.events),
        Page::Log => draw_tail(frame, body, "log", &run.log),
    }
}

/// Draws the headline, and the help on the keys if there is space for both.
fn draw_headline(frame: &mut Frame, area: Rect, (text, tone): &TonedLine) {
    let headline = styled(text, *tone).bold();
    if headline.width() + KEY_HELP.len() < area.width.into() {
        frame.render_widget(Line::from(KEY_HELP).dim().right_aligned(), area);
    }
    frame.render_widget(headline, area);
}

fn draw_overview(frame: &mut Frame, area: Rect, dashboard: &Dashboard, run: &RunPanes) {
    let max_rows = usize::from(area.height * 3 / 10 + 1);
    let rows = most_important(dashboard.status_rows(run), max_rows);
    let status_height = u16::try_from(rows.len().min(max_rows)).unwrap_or_default();
    let [status, upper, middle, lower] =
        Layout::vertical([Length(status_height), Fill(8), Fill(4), Fill(4)]).areas(area);
    frame.render_widget(status_table(&rows), status);

    let sidebar = Length((area.width / 6).clamp(14, 24));
    let [loss, step_time, devices] = Layout::horizontal([Fill(3), Fill(2), sidebar]).spacing(1).areas(upper);
    draw_plots(frame, [loss, step_time], &dashboard.history);
    draw_list(frame, devices, "devices", &dashboard.devices);

    let with_sidebar = Layout::horizontal([Fill(1), sidebar]).spacing(1);
    let [events, checkpoints] = with_sidebar.areas(middle);
    draw_tail(frame, events, "events", &dashboard.history.events);
    draw_list(frame, checkpoints, "checkpoints", &dashboard.checkpoints);

    let [log, ranks] = with_sidebar.areas(lower);
    draw_tail(frame, log, "log", &run.log);
    draw_list(frame, ranks, "ranks", &run.ranks);
}

/// Drops plain rows from the bottom until the rest fit, so that warnings stay in view. The loss is left to its plot.
fn most_important(mut rows: Vec<StatusRow<'_>>, max_rows: usize) -> Vec<StatusRow<'_>> {
    rows.retain(|(label, ..)| *label != "loss");
    while rows.len() > max_rows {
        match rows.iter().rposition(|(.., tone)| *tone == Tone::Plain) {
            Some(index) if index >= ESSENTIAL_ROWS => rows.remove(index),
            _ => break,
        };
    }
    rows
}

fn status_table(rows: &[StatusRow<'_>]) -> Paragraph<'static> {
    let lines =
        rows.iter().map(|(label, value, tone)| Line::from(vec![format!("{label:<11}").dim(), styled(value, *tone)]));
    Paragraph::new(lines.collect::<Vec<_>>())
}

/// The text in the tone's colour, on one line, and without anything that could act on the terminal.
fn styled(text: &str, tone: Tone) -> Span<'static> {
    let style = match tone {
        Tone::Plain => Style::new(),
        Tone::Faint => Style::new().dim(),
        Tone::Good => Style::new().green(),
        Tone::Caution => Style::new().yellow(),
        Tone::Bad => Style::new().red(),
    };
    Span::styled(text::printable(&text::without_colours(text)).replace(['\n', '\t'], " "), style)
}

fn pane(title: &str) -> Block<'static> {
    Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(format!("{title} ").bold().not_dim())
}

fn draw_text(frame: &mut Frame, area: Rect, title: &str, lines: &[TonedLine]) {
    let lines: Vec<Line> = lines.iter().map(|(text, tone)| styled(text, *tone).into()).collect();
    frame.render_widget(Paragraph::new(lines).block(pane(title)), area);
}

/// Draws as many of the last lines as fit below the title.
fn draw_tail(frame: &mut Frame, area: Rect, title: &str, lines: &[TonedLine]) {
    let visible = usize::from(area.height.saturating_sub(1));
    draw_text(frame, area, title, &lines[lines.len().saturating_sub(visible)..]);
}

/// Draws as many of the first lines as fit. If some do not, the title says how many there are in all.
fn draw_list(frame: &mut Frame, area: Rect, title: &str, lines: &[TonedLine]) {
    let is_cut_off = lines.len() >= area.height.into();
    let title = if is_cut_off { format!("{} {title}", lines.len()) } else { title.to_owned() };
    draw_text(frame, area, &title, lines);
}

fn draw_plots(frame: &mut Frame, [loss, step_time]: [Rect; 2], history: &HistoryPanes) {
    draw_plot(frame, loss, &Series { title: "loss", unit: "", line: &history.loss, dots: &history.validation });
    draw_plot(frame, step_time, &Series { title: "step time", unit: " s", line: &history.step_seconds, dots: &[] });
}

fn draw_plot(frame: &mut Frame, area: Rect, series: &Series<'_>) {
    let points = || series.line.iter().chain(series.dots);
    let steps = bounds(points().map(|(step, _)| *step));
    let values = bounds(points().map(|(_, value)| *value));
    let (Some(steps), Some(values), Some((_, latest))) = (steps, values, series.line.last()) else {
        draw_text(frame, area, series.title, &[("nothing yet".to_owned(), Tone::Faint)]);
        return;
    };
    let datasets = vec![
        Dataset::default().data(series.line).marker(Marker::Braille).graph_type(GraphType::Line).fg(Color::Cyan),
        Dataset::default().data(series.dots).marker(Marker::Braille).graph_type(GraphType::Scatter).fg(Color::Yellow),
    ];
    let chart = Chart::new(datasets)
        .block(pane(&format!("{} {}{}", series.title, text::format_number(*latest), series.unit)))
        .x_axis(Axis::default().bounds(steps).labels(steps.map(|step| format!("{step:.0}").dim())).dim())
        .y_axis(Axis::default().bounds(values).labels(values.map(|value| text::format_number(value).dim())).dim());
    frame.render_widget(chart, area);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_page_is_drawn_at_any_size_with_no_control_code() {
        let hostile = "\x1b]0;title\x07\x1b[2J\u{9b}训练\n".repeat(30);
        let lines = || vec![(hostile.clone(), Tone::Bad); 50];
        let loss = vec![(1.0, 1e300), (2.0, -1e300), (3.0, 0.0)];
        let run = RunPanes {
            headline: (hostile.clone(), Tone::Good),
            status_rows: vec![("step", hostile.clone(), Tone::Plain); 20],
            ranks: lines(),
            log: lines(),
        };
        let history = HistoryPanes { loss, validation: Vec::new(), step_seconds: vec![(5.0, 1.0)], events: lines() };
        let dashboard = Dashboard { run: Some(run), history, devices: lines(), checkpoints: lines(), error: None };
        for (width, height) in [(0, 0), (1, 1), (5, 40), (200, 3), (20, 9), (80, 24), (250, 70)] {
            for page in [Page::Overview, Page::Status, Page::Plots, Page::Events, Page::Log] {
                let mut terminal = ratatui::Terminal::new(ratatui::backend::TestBackend::new(width, height)).unwrap();
                let drawn = terminal.draw(|frame| draw(frame, &dashboard, page)).unwrap();
                assert!(!drawn.buffer.content.iter().any(|cell| cell.symbol().contains(char::is_control)));
            }
        }
    }
}
