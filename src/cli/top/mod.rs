//! `trainctl top`

mod screen;
mod sources;

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::project::{Project, Selection};
use crate::error::Refusal;
use screen::{Page, Sights};
use sources::News;

pub fn run(selection: &Selection) -> Result<()> {
    if !std::io::stdout().is_terminal() {
        bail!(Refusal::Usage("`top` needs a terminal; use `ssh -t`, or `trainctl status`".to_owned()));
    }
    let news = sources::watch(Project::find(selection)?)?;
    let is_told_to_leave = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, is_told_to_leave.clone())?;
    }
    // The wait for a key spins for ever on a terminal that has gone, and no SIGHUP need come.
    std::thread::spawn(|| {
        while std::io::stdout().is_terminal() {
            std::thread::sleep(Duration::from_secs(1));
        }
        std::process::exit(1)
    });
    let mut terminal = ratatui::try_init().context("cannot use this terminal; try `trainctl status`")?;
    let shown = show(&mut terminal, &news, &is_told_to_leave);
    let _ = ratatui::try_restore();
    shown
}

/// Only what has changed is sent to the terminal, so a slow link keeps up.
fn show(terminal: &mut DefaultTerminal, news: &Receiver<News>, is_told_to_leave: &AtomicBool) -> Result<()> {
    let (mut sights, mut page, mut is_stale) = (Sights::default(), Page::Overview, true);
    while !is_told_to_leave.load(Ordering::Relaxed) {
        is_stale |= news.try_iter().map(|news| sights.take_in(news)).count() > 0;
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| screen::draw(frame, &sights, page))?;
        }
        if !event::poll(Duration::from_millis(100))? {
            continue;
        }
        is_stale = true;
        let Event::Key(key) = event::read()? else { continue };
        let toggle = |chosen| if page == chosen { Page::Overview } else { chosen };
        page = match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Char('q'), _) | (KeyCode::Char('c'), true) => break,
            (KeyCode::Char('l'), true) => terminal.clear().map(|()| page)?,
            (KeyCode::Char('l'), _) => toggle(Page::Log),
            (KeyCode::Char('e'), _) => toggle(Page::Events),
            (KeyCode::Char('p'), _) => toggle(Page::Plots),
            (KeyCode::Char('s'), _) => toggle(Page::Status),
            (KeyCode::Esc, _) => Page::Overview,
            _ => page,
        };
    }
    Ok(())
}
