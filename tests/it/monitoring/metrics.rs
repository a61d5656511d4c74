//! Tests the Prometheus metrics.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use super::*;

fn call(port: u16, request: &str) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    write!(stream, "{request} HTTP/1.1\r\nHost: x\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    Some(answer)
}

#[test]
fn promtool_accepts_what_is_served_and_written_and_the_rules_use_only_that() {
    let project = Project::scripted(Process, &["--save-interval=10", "--best-at=10"]);
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    project.configure(toml! { name = "a \"b\" \\ 训练" metrics = { listen = port, textfile = "run.prom" } });
    project.start_training();
    project.until("a warning", |status| status["warnings"].to_string().contains("correct metrics.listen"));
    drop(holder);

    let _idler = eventually("the port", || TcpStream::connect(("127.0.0.1", port)).ok());
    let has_all =
        |answer: &String| ["trainctl_saves_left", "trainctl_step_duration"].iter().all(|name| answer.contains(name));
    let served = eventually("every metric", || call(port, "GET /metrics").filter(has_all));
    project.write("served", served.split_once("\r\n\r\n").unwrap().1);
    project.promtool("check metrics <served").exits(0);
    assert!(
        call(port, "POST /metrics").unwrap().starts_with("HTTP/1.1 405")
            && call(port, "GET /").unwrap().contains(" 404 ")
    );
    assert!(TcpStream::connect(("127.0.0.2", port)).is_err());

    let root = env!("CARGO_MANIFEST_DIR");
    let rules = std::fs::read_to_string(format!("{root}/monitoring/alerts.yml")).unwrap();
    let docs = std::fs::read_to_string(format!("{root}/docs/reference/metrics.md")).unwrap();
    let name = regex::Regex::new(r"trainctl_(\w+)").unwrap();
    name.find_iter(&rules).for_each(|used| assert!(served.contains(&format!("\n{}{{", used.as_str())), "{used:?}"));
    name.captures_iter(&served).for_each(|metric| assert!(docs.contains(&format!("`{}`", &metric[1])), "{metric:?}"));
    project.promtool(&format!("check rules '{root}/monitoring/alerts.yml'")).exits(0);
    project.promtool(&format!("test rules '{root}/tests/rig/alerts_test.yml'")).exits(0);

    project.ok("graceful-stop");
    project.assert_nothing_left();
    assert!(
        project.read("run.prom").contains("state=\"stopped\"} 1") && project.read("run.prom").contains("训练\"} 0\n")
    );
    project.promtool("check metrics <run.prom").exits(0);
    project.ok("metrics").says("state=\"stopped\"} 1");
}

#[test]
fn without_the_table_the_supervisor_listens_on_no_port() {
    let project = Project::scripted(Process, &[]);
    let pid = project.start_training()["supervisor_pid"].as_u64().unwrap();
    let ports =
        ["tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default()).concat();
    for open in
        std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().filter_map(|fd| fd.path().read_link().ok())
    {
        let inode = open.to_str().unwrap().strip_prefix("socket:[").map(|inode| inode.trim_end_matches(']'));
        assert!(!ports.lines().any(|line| inode.is_some() && line.split_whitespace().nth(9) == inode));
    }
}
