//! Tests `top` and the report on a real Megatron-Bridge run that crashes.

use super::*;

/// Set `TRAINCTL_TEST_PICTURES` to a folder to keep the screenshots.
#[test]
fn slow_in_tmux_and_chromium_as_root_a_run_with_a_crash_is_seen_whole() {
    let project = with_env(with_env(bridge(Process, "run"), "SAVE_SLEEP", "2"), "EVAL_SLEEP", "2");
    project.restart_at_once().ok("start -- checkpoint.save_interval=10");
    let terminal = Terminal::open(&project);
    terminal.enter("trainctl top");
    terminal.until_it_shows(&["bridge: starting (attempt 1)"]);
    send(rank_pids(&project.until_step(17))[1], Signal::SIGKILL);

    project.until("the second attempt", |status| status["attempt"] == 2 && status["step"].as_u64() > Some(21));
    let panes = ["loss ", "step time ", "devices", "checkpoints", "ranks", "events", "log ─", "tokens/s", "q quit"];
    let small = terminal.until_it_shows(&[&panes[..], &["training (attempt 2)", "ago: failed at step"]].concat());
    assert!(small.lines().count() == 24 && small.contains(|dot| ('⠁'..='⣿').contains(&dot)), "{small}");
    for (width, height) in [("9", "4"), ("130", "40")] {
        terminal.tmux(&["resize-window", "-x", width, "-y", height]);
    }
    let large = terminal.until_it_shows(&[&panes[..], &[&"─".repeat(90)]].concat());
    terminal.tmux(&["send-keys", "e"]);
    terminal.until_it_shows(&["started bridge", "attempt 2 launched, to resume from step 10"]);
    terminal.tmux(&["send-keys", "q"]);
    terminal.until_it_shows(&["prompt>"]);

    project.ok("wait");
    project.ok("report -o report.html");
    let page = project.in_chromium("report.html", "--dump-dom");
    for part in [
        "bridge: finished (attempt 2)",
        "Tokens per second",
        "sigkill",
        "would lose the least time",
        "<polyline",
        "<circle",
        "<polygon",
    ] {
        assert!(page.contains(part), "{part}");
    }
    let report = project.ok("report --json").json();
    for on in ["kept_steps", "redone_steps", "saving", "evaluating", "starting"] {
        assert!(report["ledger"]["seconds"][on].as_f64() > Some(1.0), "{on}: {}", report["ledger"]);
    }
    let rows = project.ok("report --csv").stdout;
    let kept =
        rows.lines().map(|row| row.split(',').collect::<Vec<_>>()).filter(|row| row[2] == "true" && !row[3].is_empty());
    let expected = uninterrupted(false).values().map(|loss| loss.parse::<f64>().unwrap());
    assert_eq!(kept.map(|row| row[3].parse::<f64>().unwrap()).collect::<Vec<_>>(), expected.collect::<Vec<_>>());

    if let Ok(folder) = std::env::var("TRAINCTL_TEST_PICTURES") {
        project.in_chromium("report.html", &format!("--screenshot={folder}/report.png"));
        fs::write(format!("{folder}/top.txt"), small + &large).unwrap();
    }
}
