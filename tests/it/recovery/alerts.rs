//! Tests alerts and the heartbeat, against servers on loopback.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::*;

const HOSTILE: &str = "--last-words=RuntimeError: <!channel> <at user_id=\"all\"> $(touch pwned) \u{1b}[2J & 训练";
/// An independent implementation of the signatures that Feishu and DingTalk document.
const SIGN: &str = "import base64, hmac, sys, urllib.parse
kind, time = sys.argv[1:]
key, message = (f'{time}\\ns3cret', '') if kind == 'feishu' else ('s3cret', f'{time}\\ns3cret')
sign = base64.b64encode(hmac.digest(key.encode(), message.encode(), 'sha256')).decode()
print(sign if kind == 'feishu' else urllib.parse.quote_plus(sign), end='')";

fn signature(project: &Project, kind: &str, time: &str) -> String {
    String::from_utf8(project.shell(PLAIN_PYTHON).args(["-c", SIGN, kind, time]).output().unwrap().stdout).unwrap()
}

fn bodies(server: &Server, path: &str) -> Vec<Value> {
    let requests = server.requests().into_iter().filter(|request| request.path.starts_with(path));
    requests.map(|request| serde_json::from_slice(&request.body).unwrap()).collect()
}

#[test]
fn each_service_gets_one_message_in_its_own_form_and_log_text_stays_text() {
    let server = Server::start(|_| Server::reply(200, "", br#"{"code":0,"errcode":0}"#));
    let project = unattended(Process, &["--steps=20", "--fail-at=14", "--faulty-launches=2", HOSTILE]);
    let url = |path| format!("{}/{path}?key=t0ken", server.address);
    project.write("slack.url", format!("\u{feff}{}\r\n", url("slack")));
    project.configure(toml! { alert = [
        { kind = "webhook", url = (url("json")) },
        { kind = "slack", url_file = "slack.url" },
        { kind = "feishu", url = (url("feishu")), secret = "s3cret" },
        { kind = "dingtalk", url = (url("ding")), secret = "s3cret" },
        { kind = "wecom", url = (url("wecom")) },
        { kind = "command", command = ["sh", "-c", "cat >> told"], on_finish = true },
    ] });
    let said = project.ok("start --foreground");
    project.until_at_rest();
    assert_eq!((server.requests().len(), project.lines("told").len()), (5, 2));

    let json = &bodies(&server, "/json")[0];
    assert!(
        json["event"] == "restarting" && json["cause"] == "unknown" && json["step"] == 13 && json["steps_lost"] == 3,
        "{json}"
    );
    assert!(json["node"].as_str().is_some_and(|node| json["text"].as_str().unwrap().contains(node)));
    assert!(bodies(&server, "/slack")[0]["text"].as_str().unwrap().contains("&lt;!channel&gt;"));
    let (feishu, ding, wecom) =
        (&bodies(&server, "/feishu")[0], &bodies(&server, "/ding")[0], &bodies(&server, "/wecom")[0]);
    assert!(feishu["msg_type"] == "text" && ding["msgtype"] == "text" && wecom["msgtype"] == "text");
    for text in [&feishu["content"]["text"], &ding["text"]["content"], &wecom["text"]["content"]]
        .map(|text| text.as_str().unwrap())
    {
        assert!(text.contains("训练") && text.contains("Steps lost: 3") && !text.contains(['<', '\u{1b}']), "{text}");
    }
    assert_eq!(feishu["sign"], signature(&project, "feishu", feishu["timestamp"].as_str().unwrap()));
    let path = server.requests().into_iter().find(|request| request.path.starts_with("/ding")).unwrap().path;
    let (time, sign) = path.split_once("key=t0ken&timestamp=").unwrap().1.split_once("&sign=").unwrap();
    assert_eq!((time.len(), sign), (13, signature(&project, "ding", time).as_str()));

    let shown = [said.stderr, project.ok("events --json").stdout, project.ok("start --dry-run --json").stdout].concat();
    assert!(!shown.contains("t0ken") && !shown.contains("s3cret") && !project.exists("pwned"));
}

#[test]
fn a_crash_after_a_planned_exit_is_reported() {
    let project = unattended(Process, &["--steps=20", "--exit-interval=10", "--fail-at=14", "--faulty-launches=2"]);
    project.configure(toml! { alert = [{ kind = "command", command = ["sh", "-c", "cat >> told"] }] });
    project.ok("start --foreground --set restart.after_planned_exit=true");
    project.until_at_rest();
    assert!(matches!(&project.lines("told")[..], [told] if told.contains("restarting")));
}

#[test]
fn a_final_failure_is_reported_after_the_supervisor_has_gone_and_a_busy_service_is_tried_again() {
    let server = Server::start(|request| Server::reply(if request.tries < 2 { 503 } else { 200 }, "", b""));
    let project = unattended(Process, &["--setup-fails=1", "--last-words=ImportError: x"]);
    project
        .configure(toml! { alert = [{ kind = "webhook", url = (server.address.clone()) }] })
        .run("start --foreground")
        .exits(4);
    project.until_at_rest();
    let told = bodies(&server, "/");
    assert!(told.len() == 3 && told[2]["event"] == "halted" && told[2]["remedy"].is_string(), "{told:?}");
}

#[test]
fn a_chat_that_gets_too_many_messages_is_tried_again() {
    let server = Server::start(|request| match (request.tries, request.path.as_str()) {
        (0, "/feishu") => Server::reply(400, "", br#"{"code":9499,"msg":"too many request"}"#),
        (0, _) => Server::reply(200, "", br#"{"errcode":660026,"errmsg":"limit"}"#),
        _ => Server::reply(200, "", b"{}"),
    });
    let project = unattended(Process, &["--setup-fails=1", "--last-words=ImportError: x"]);
    let url = |path| format!("{}/{path}", server.address);
    project.configure(
        toml! { alert = [{ kind = "feishu", url = (url("feishu")) }, { kind = "dingtalk", url = (url("ding")) }] },
    );
    project.run("start --foreground").exits(4);
    project.until_at_rest();
    assert_eq!([bodies(&server, "/feishu").len(), bodies(&server, "/ding").len()], [2, 2]);
    project.ok("install --root root").says("HTTPS_PROXY");
}

#[test]
fn an_endpoint_that_never_answers_delays_nothing_and_the_heartbeat_ends_with_the_supervisor() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let project = unattended(Process, &[]);
    let beats = count_beats(&project);
    project
        .configure(toml! { alert = [{ kind = "slack", url = (format!("http://{}", silent.local_addr().unwrap())) }] });
    send(rank_pids(&project.start_training())[0], Signal::SIGKILL);
    let _unanswered = silent.accept().unwrap();
    project.until_attempt(2);
    beats(1);
    project.ok("graceful-stop");
    let helpers = || project.processes().into_iter().map(command_line).collect::<Vec<_>>();
    eventually("only the alert to be left", || {
        matches!(&helpers()[..], [line] if line.ends_with(" alert ")).then_some(())
    });
}

#[test]
fn a_test_message_shows_what_a_service_refuses_and_never_its_url() {
    let server = Server::start(|_| Server::reply(200, "", br#"{"errcode":310000,"errmsg":"sign not match"}"#));
    let project = unattended(Process, &[]);
    project.run("test-alerts").exits(2);
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    project.configure(toml! { alert = [
        { kind = "dingtalk", url = (format!("{}/t0ken", server.address)) },
        { kind = "slack", url = (format!("http://{closed}/t0ken")) },
        { kind = "webhook", url = (server.address.clone()) },
    ] });
    let outcome = project.run("test-alerts").exits(1).says("sign not match").says("refused").says("3 (webhook): sent");
    assert!(!outcome.stdout.contains("t0ken"));
    project
        .configure(toml! { alert = [{ kind = "slack", url_file = "absent" }] })
        .run("start")
        .exits(1)
        .says("url_file");
    for key in ["[[alert]]\nlink", "heartbeat", "job.script = 'a'\nheartbeat.url_file"] {
        project.write("trainctl.toml", format!("name = 'a'\n{key} = 'https://localhost/t0ken'"));
        assert!(!project.run("test-alerts").exits(2).stderr.contains("t0ken"));
    }
}

/// Serves HTTPS on a free port of loopback, with a certificate from a CA of its own, until its stdin closes.
const HTTPS_SERVER: &str = "import http.server, ssl, subprocess, sys, threading
certify = 'openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 '
subprocess.run((certify + '-subj /CN=ca -keyout ca.key -out ca.pem').split(), check=True)
signed = '-subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key'
extensions = ' -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1'
subprocess.run((certify + signed + extensions).split(), check=True)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers['Content-Length']))
        self.send_response(204)
        self.end_headers()
server, context = http.server.HTTPServer(('127.0.0.1', 0), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain('cert.pem', 'key.pem')
server.socket = context.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()";

#[test]
fn https_trusts_only_the_systems_certificates_and_plain_http_needs_none() {
    let project = unattended(Process, &[]);
    let mut python = project.shell(PLAIN_PYTHON);
    python.args(["-c", HTTPS_SERVER]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut https = python.spawn().unwrap();
    let port = BufReader::new(https.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let http = Server::start(|_| Server::reply(200, "", b""));
    project.write("no-certificates/empty.pem", "");

    let is_delivered = |url: &str, certificates: &str| {
        project.configure(toml! { alert = [{ kind = "webhook", url = url }] });
        let mut command = project.command("test-alerts");
        command.env("SSL_CERT_FILE", certificates).env("SSL_CERT_DIR", "no-certificates");
        command.output().unwrap().status.success()
    };
    assert!(is_delivered(&format!("https://127.0.0.1:{port}"), "ca.pem"));
    assert!(!is_delivered(&format!("https://127.0.0.1:{port}"), "no-certificates/empty.pem"));
    assert!(is_delivered(&http.address, "no-certificates/empty.pem"));
    https.wait().unwrap();
}
