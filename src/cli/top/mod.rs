//! `trainctl top` shows the run live in the terminal.
//!
//! This file has the loop that reads keys and redraws. [`sources`] reads the run on background threads, and [`screen`]
//! draws their latest updates.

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
use crate::error::ExitError;
use screen::{Dashboard, Page};
use sources::Update;

const KEY_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub fn run(selection: &Selection) -> Result<()> {
    if !std::io::stdout().is_terminal() {
        bail!(ExitError::Usage("`top` needs a terminal; use `ssh -t`, or `trainctl status`".to_owned()));
    }
    let updates = sources::start(Project::find(selection)?)?;
    let should_quit = Arc::new(AtomicBool::new(false));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, should_quit.clone())?;
    }
    exit_when_terminal_closes();
    let mut terminal = ratatui::try_init().context("cannot use this terminal; try `trainctl status`")?;
    let result = show_until_quit(&mut terminal, &updates, &should_quit);
    let _ = ratatui::try_restore();
    result
}

/// Once the terminal has been closed, the wait for a key spins for ever, and a SIGHUP does not always arrive.
fn exit_when_terminal_closes() {
    std::thread::spawn(|| {
        while std::io::stdout().is_terminal() {
            std::thread::sleep(Duration::from_secs(1));
        }
        std::process::exit(1)
    });
}

/// Redraws after each update or key. Only the cells that have changed are sent, so a slow connection keeps up.
fn show_until_quit(terminal: &mut DefaultTerminal, updates: &Receiver<Update>, should_quit: &AtomicBool) -> Result<()> {
    let mut dashboard = Dashboard::default();
    let mut page = Page::Overview;
    let mut needs_redraw = true;
    while !should_quit.load(Ordering::Relaxed) {
        for update in updates.try_iter() {
            dashboard.apply(update);
            needs_redraw = true;
        }
        if needs_redraw {
            terminal.draw(|frame| screen::draw(frame, &dashboard, page))?;
        }
        needs_redraw = event::poll(KEY_POLL_INTERVAL)?;
        if !needs_redraw {
            continue;
        }
        let Event::Key(key) = event::read()? else { continue };
        let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match key.code {
            KeyCode::Char('q') => break,
            KeyCode::Char('c') if has_control => break,
            KeyCode::Char('l') if has_control => terminal.clear()?,
            KeyCode::Char('l') => page = page.toggle(Page::Log),
            KeyCode::Char('e') => page = page.toggle(Page::Events),
            KeyCode::Char('p') => page = page.toggle(Page::Plots),
            KeyCode::Char('s') => page = page.toggle(Page::Status),
            KeyCode::Esc => page = Page::Overview,
            _ => {}
        }
    }
    Ok(())
}
