//! Gathers what `top` shows. Each source has a thread, so that one which hangs holds up neither the rest nor the keys.

use std::fs::File;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;

use crate::checkpoint::manager::CheckpointManager;
use crate::cli::output::{self, Tone};
use crate::cli::project::Project;
use crate::cli::status::{self, Row, Status};
use crate::control::View;
use crate::domain::health::Health;
use crate::report::{RunHistory, events};
use crate::runtime::accelerator::{self, Device};
use crate::shim::log;
use crate::store::Store;

const MOST_LINES: usize = 200;
const END_OF_THE_LOG: u64 = 64 << 10;

pub type Lines = Vec<(String, Tone)>;

pub enum News {
    Run(Sight),
    Past(Past),
    Devices(Lines),
    Checkpoints(Lines),
    Trouble(String),
}

pub struct Sight {
    pub headline: (String, Tone),
    pub rows: Vec<Row>,
    pub ranks: Lines,
    pub log: Lines,
}

#[derive(Default)]
pub struct Past {
    pub loss: Vec<(f64, f64)>,
    pub validation: Vec<(f64, f64)>,
    pub step_seconds: Vec<(f64, f64)>,
    pub events: Lines,
}

pub fn watch(mut project: Project) -> Result<Receiver<News>> {
    let ((store, _), (sender, news)) = (project.current()?, mpsc::channel());
    let (of_devices, of_checkpoints, mut review) = (store.clone(), store.clone(), RunHistory::of(&store)?);
    every(1, &sender, move || Ok(News::Past(past(&store, &mut review)?)));
    every(3, &sender, move || Ok(News::Devices(devices(&View::of(&of_devices)?))));
    every(5, &sender, move || Ok(News::Checkpoints(checkpoints(&of_checkpoints)?)));
    let store = project.store();
    every(1, &sender, move || {
        let view = status::with_a_forecast(View::of(&store)?);
        let status = Status::of(&view, project.name(&[]));
        let rows = status.vitals().into_iter().chain(status.warnings()).collect();
        Ok(News::Run(Sight {
            headline: (status.headline(), status.tone()),
            rows,
            ranks: ranks(&view),
            log: log_tail(&view),
        }))
    });
    Ok(news)
}

fn every(seconds: u64, sender: &Sender<News>, mut look: impl FnMut() -> Result<News> + Send + 'static) {
    let sender = sender.clone();
    std::thread::spawn(move || {
        while sender.send(look().unwrap_or_else(|error| News::Trouble(format!("{error:#}")))).is_ok() {
            std::thread::sleep(Duration::from_secs(seconds));
        }
    });
}

fn past(store: &Store, review: &mut RunHistory) -> Result<Past> {
    review.update()?;
    let (limits, mut past) = (review.kept_through(), Past::default());
    for (one, limit) in review.attempts.iter_mut().zip(limits) {
        one.read_logs(|_, _| {});
        // The latest is shown whole, so that its end can be seen.
        let is_latest = review.run.attempt.as_ref().is_some_and(|latest| latest.number == one.attempt.number);
        let kept = |points: Vec<(u64, f64)>| {
            let kept = points.into_iter().filter(move |(step, _)| is_latest || *step <= limit);
            kept.map(|(step, value)| (step as f64, value))
        };
        past.loss.extend(kept(one.loss.points()));
        past.validation.extend(kept(one.validation.points()));
        past.step_seconds.extend(kept(one.step_seconds().points()));
    }
    let lines = events::lines(&events::tell(store, &review.entries), true);
    let show = |line: &events::Line| {
        let at = output::local_time(line.at);
        let tone = if line.is_an_incident { Tone::Caution } else { Tone::Plain };
        (format!("{} {}", at.get(5..16).unwrap_or(&at), line.text), tone)
    };
    past.events = lines[lines.len().saturating_sub(MOST_LINES)..].iter().map(show).collect();
    Ok(past)
}

fn ranks(view: &View) -> Lines {
    let of_a_node = |ranks: &[crate::domain::run::Rank]| {
        let (first, last) = (&ranks[0], &ranks[ranks.len() - 1]);
        let numbers = if ranks.len() == 1 { first.rank.to_string() } else { format!("{}-{}", first.rank, last.rank) };
        let place = match view.nodes.get(first.node) {
            Some(node) if first.is_remote => node.clone(),
            _ => format!("pid {}", first.host_pid.map_or("?".to_owned(), |pid| pid.to_string())),
        };
        (format!("{numbers:>2} {place}"), Tone::Plain)
    };
    view.ranks.chunk_by(|a, b| a.is_remote && a.node == b.node).map(of_a_node).collect()
}

fn log_tail(view: &View) -> Lines {
    // Megatron's step lines are in the last node's.
    let last = view.folders.last().filter(|_| view.folders.len() > 1).map(|node| node.file(crate::shim::protocol::LOG));
    let candidates = last
        .into_iter()
        .chain(view.log.clone())
        .filter_map(|path| Some((File::open(&path).ok()?.metadata().ok()?, path)));
    let Some((file, path)) = candidates.max_by_key(|(file, _)| file.modified().ok()) else { return Vec::new() };
    let mut lines = Vec::new();
    let keep = |line: &str| lines.extend((!line.trim().is_empty()).then(|| (format!("{line:.1000}"), Tone::Plain)));
    let _ = log::read_lines(&path, file.len().saturating_sub(END_OF_THE_LOG), true, keep);
    lines.split_off(lines.len().saturating_sub(MOST_LINES))
}

fn devices(view: &View) -> Lines {
    let Some(config) = view.snapshot.as_ref().map(|snapshot| &snapshot.config) else { return Vec::new() };
    let faint = |text: String| vec![(text, Tone::Faint)];
    if config.is_remote() {
        return faint("on other hosts".to_owned());
    }
    let (vendor, tool) = (accelerator::of(config), accelerator::of(config).terms().tool);
    let show = |device: Device| match device.fault {
        Some(fault) => (format!("{:>2} {fault}", device.index), Tone::Bad),
        None => {
            let load = device.load_percent.map_or("?".to_owned(), |load| load.to_string());
            (format!("{:>2} {load:>3}% {:>3}G", device.index, (device.used_mebibytes + 512) / 1024), Tone::Plain)
        }
    };
    match vendor.inventory(&|arguments| accelerator::ask_here(tool, arguments)) {
        Ok(Some(devices)) => devices.into_iter().map(show).collect(),
        Ok(None) | Err(accelerator::Silence::NoProgram) => faint("none".to_owned()),
        Err(accelerator::Silence::Failed(why)) => vec![(format!("{tool} {why}"), Tone::Bad)],
    }
}

fn checkpoints(store: &Store) -> Result<Lines> {
    let view = View::of(store)?;
    let Some(manager) = view.snapshot.as_ref().and_then(|snapshot| CheckpointManager::new(snapshot).ok()) else {
        return Ok(Vec::new());
    };
    let catalog = manager.knowing(store, &view.run, view.snapshot.as_ref()).catalog()?;
    let show = |entry: &crate::checkpoint::CatalogEntry| {
        let (state, tone) = match entry.facts.health {
            Health::Complete if entry.suspect => ("suspect".to_owned(), Tone::Caution),
            Health::Complete => (ByteSize(entry.facts.bytes).display().iec_short().to_string(), Tone::Plain),
            Health::Writing => ("writing".to_owned(), Tone::Faint),
            Health::Incomplete => ("incomplete".to_owned(), Tone::Caution),
            Health::Unknown => ("unknown".to_owned(), Tone::Caution),
            Health::Corrupt => ("corrupt".to_owned(), Tone::Bad),
        };
        (format!("{} {state}", entry.facts.step), tone)
    };
    Ok(catalog.entries.iter().rev().take(MOST_LINES).map(show).collect())
}
