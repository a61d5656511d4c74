//! Lays out `top`.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Axis, Block, Borders, Chart, Dataset, GraphType, Paragraph, Wrap};

use super::sources::{Lines, News, Past, Sight};
use crate::cli::output::Tone;
use crate::report::curve::bounds;
use crate::text;

const KEYS: &str = "q quit  s status  p plots  e events  l log";

#[derive(Clone, Copy, PartialEq)]
pub enum Page {
    Overview,
    Status,
    Plots,
    Events,
    Log,
}

#[derive(Default)]
pub struct Sights {
    run: Option<Sight>,
    past: Past,
    devices: Lines,
    checkpoints: Lines,
    trouble: Option<(String, std::time::Instant)>,
}

impl Sights {
    pub fn take_in(&mut self, news: News) {
        self.trouble.take_if(|(_, since)| since.elapsed().as_secs() > 6);
        match news {
            News::Run(run) => self.run = Some(run),
            News::Past(past) => self.past = past,
            News::Devices(devices) => self.devices = devices,
            News::Checkpoints(checkpoints) => self.checkpoints = checkpoints,
            News::Trouble(why) => self.trouble = Some((why, std::time::Instant::now())),
        }
    }
}

pub fn draw(frame: &mut Frame, sights: &Sights, page: Page) {
    let [head, body] = Layout::vertical([Length(1), Fill(1)]).areas(frame.area());
    let Some(run) = &sights.run else {
        return frame.render_widget(
            sights.trouble.as_ref().map_or("Looking...".into(), |(why, _)| styled(why, Tone::Bad)),
            head,
        );
    };
    let headline = styled(&run.headline.0, run.headline.1).bold();
    if headline.width() + KEYS.len() < head.width.into() {
        frame.render_widget(Line::from(KEYS).dim().right_aligned(), head);
    }
    frame.render_widget(headline, head);

    let trouble = sights.trouble.iter().map(|(why, _)| ("error", why.as_str(), Tone::Bad));
    let rows = trouble.chain(run.rows.iter().map(|(label, value, tone)| (*label, value.as_str(), *tone)));
    let mut rows: Vec<_> = rows.collect();
    let row = |(label, value, tone)| Line::from(vec![format!("{label:<11}").dim(), styled(value, tone)]);
    match page {
        Page::Status => {
            return frame.render_widget(
                Paragraph::new(Vec::from_iter(rows.into_iter().map(row))).wrap(Wrap { trim: false }),
                body,
            );
        }
        Page::Plots => return plots(frame, Layout::vertical([Fill(3), Fill(2)]).areas(body), &sights.past),
        Page::Events => return tail(frame, body, "events", &sights.past.events),
        Page::Log => return tail(frame, body, "log", &run.log),
        Page::Overview => {}
    }

    let room = usize::from(body.height * 3 / 10 + 1);
    // The plot has the loss, and bad news outranks the rest.
    rows.retain(|(label, ..)| *label != "loss");
    while let Some(dull) =
        rows.iter().rposition(|(.., tone)| *tone == Tone::Plain).filter(|index| rows.len() > room && *index > 2)
    {
        rows.remove(dull);
    }
    let height = u16::try_from(rows.len().min(room)).unwrap_or_default();
    let [vitals, middle, events, log] = Layout::vertical([Length(height), Fill(8), Fill(4), Fill(4)]).areas(body);
    frame.render_widget(Paragraph::new(Vec::from_iter(rows.into_iter().map(row))), vitals);
    let side = (body.width / 6).clamp(14, 24);
    let [loss, step_time, devices] = Layout::horizontal([Fill(3), Fill(2), Length(side)]).spacing(1).areas(middle);
    plots(frame, [loss, step_time], &sights.past);
    list(frame, devices, "devices", &sights.devices);
    for (area, (title, lines), (sides_title, sides_lines)) in [
        (events, ("events", &sights.past.events), ("checkpoints", &sights.checkpoints)),
        (log, ("log", &run.log), ("ranks", &run.ranks)),
    ] {
        let [left, right] = Layout::horizontal([Fill(1), Length(side)]).spacing(1).areas(area);
        tail(frame, left, title, lines);
        list(frame, right, sides_title, sides_lines);
    }
}

fn styled(text: &str, tone: Tone) -> Span<'static> {
    let style = match tone {
        Tone::Plain => Style::new(),
        Tone::Faint => Style::new().dim(),
        Tone::Good => Style::new().green(),
        Tone::Caution => Style::new().yellow(),
        Tone::Bad => Style::new().red(),
    };
    let words: Vec<_> = text::printable(&text::without_colours(text)).split(['\n', '\t']).map(str::to_owned).collect();
    Span::styled(words.join(" "), style)
}

fn pane(title: String) -> Block<'static> {
    Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(format!("{title} ").bold().not_dim())
}

fn text_in(frame: &mut Frame, area: Rect, title: String, lines: &[(String, Tone)]) {
    let lines: Vec<Line> = lines.iter().map(|(text, tone)| styled(text, *tone).into()).collect();
    frame.render_widget(Paragraph::new(lines).block(pane(title)), area);
}

fn tail(frame: &mut Frame, area: Rect, title: &str, lines: &Lines) {
    text_in(frame, area, title.to_owned(), &lines[lines.len().saturating_sub(area.height.saturating_sub(1).into())..]);
}

fn list(frame: &mut Frame, area: Rect, title: &str, lines: &Lines) {
    let is_cut = lines.len() >= area.height.into();
    text_in(frame, area, if is_cut { format!("{} {title}", lines.len()) } else { title.to_owned() }, lines);
}

fn plots(frame: &mut Frame, [loss, step_time]: [Rect; 2], past: &Past) {
    plot(frame, loss, ("loss", ""), &past.loss, &past.validation);
    plot(frame, step_time, ("step time", " s"), &past.step_seconds, &[]);
}

fn plot(frame: &mut Frame, area: Rect, (title, unit): (&str, &str), line: &[(f64, f64)], dots: &[(f64, f64)]) {
    let all = || line.iter().chain(dots);
    let ranges = bounds(all().map(|(step, _)| *step)).zip(bounds(all().map(|(_, value)| *value)));
    let Some(((steps, values), (_, last))) = ranges.zip(line.last()) else {
        return text_in(frame, area, title.to_owned(), &[("nothing yet".to_owned(), Tone::Faint)]);
    };
    let curve = |points, kind, colour: Color| {
        Dataset::default().data(points).marker(Marker::Braille).graph_type(kind).fg(colour)
    };
    let chart =
        Chart::new(vec![curve(line, GraphType::Line, Color::Cyan), curve(dots, GraphType::Scatter, Color::Yellow)])
            .block(pane(format!("{title} {}{unit}", text::figure(*last))))
            .x_axis(Axis::default().bounds(steps).labels(steps.map(|step| format!("{step:.0}").dim())).dim())
            .y_axis(Axis::default().bounds(values).labels(values.map(|value| text::figure(value).dim())).dim());
    frame.render_widget(chart, area);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_page_is_drawn_at_any_size_with_no_control_code() {
        let odd = "\x1b]0;title\x07\x1b[2J\u{9b}训练\n".repeat(30);
        let lines = || vec![(odd.clone(), Tone::Bad); 50];
        let loss = vec![(1.0, 1e300), (2.0, -1e300), (3.0, 0.0)];
        let run = Sight {
            headline: (odd.clone(), Tone::Good),
            rows: vec![("step", odd.clone(), Tone::Plain); 20],
            ranks: lines(),
            log: lines(),
        };
        let past = Past { loss, validation: Vec::new(), step_seconds: vec![(5.0, 1.0)], events: lines() };
        let sights = Sights { run: Some(run), past, devices: lines(), checkpoints: lines(), trouble: None };
        for (width, height) in [(0, 0), (1, 1), (5, 40), (200, 3), (20, 9), (80, 24), (250, 70)] {
            for page in [Page::Overview, Page::Status, Page::Plots, Page::Events, Page::Log] {
                let mut terminal = ratatui::Terminal::new(ratatui::backend::TestBackend::new(width, height)).unwrap();
                let drawn = terminal.draw(|frame| draw(frame, &sights, page)).unwrap();
                assert!(!drawn.buffer.content.iter().any(|cell| cell.symbol().contains(char::is_control)));
            }
        }
    }
}
