//! A fake Docker registry on loopback. It requires a login, and serves the test image's files as the image `tiny`.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::harness::*;

/// The base64 of `test:???`. Standard and URL-safe base64 encode this password differently at any offset.
pub const LOGIN: &str = "dGVzdDo/Pz8=";
const MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

pub struct Registry {
    pub address: String,
    closed: Arc<AtomicBool>,
}

impl Registry {
    pub fn serve(project: &Project) -> Self {
        let shell =
            |line: &str| String::from_utf8(project.shell("sh").args(["-ec", line]).output().unwrap().stdout).unwrap();
        let digest = |file: &str| format!("sha256:{}", &shell(&format!("sha256sum {file}"))[..64]);
        let blob = |file: &str| (digest(file), std::fs::read(project.dir.join(file)).unwrap());
        // The marker file makes the layer unique, so the engine has to download it.
        shell(&format!(
            "c=$(docker create {} true); docker export $c >layer.tar; docker rm $c; pwd >marker; tar rf layer.tar marker; gzip -k layer.tar",
            image()
        ));
        let architecture = docker(&["version", "-f", "{{.Server.Arch}}"]);
        let rootfs = json!({ "type": "layers", "diff_ids": [digest("layer.tar")] });
        project.write(
            "image.json",
            json!({ "architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs }).to_string(),
        );

        let (config, layer) = (blob("image.json"), blob("layer.tar.gz"));
        let describe = |kind: &str, (digest, bytes): &(String, Vec<u8>)| -> Value {
            json!({ "mediaType": format!("application/vnd.docker.{kind}"), "digest": digest, "size": bytes.len() })
        };
        let layers = [describe("image.rootfs.diff.tar.gzip", &layer)];
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": describe("container.image.v1+json", &config), "layers": layers });
        project.write("manifest.json", manifest.to_string());
        let manifest = blob("manifest.json");
        let files = [("latest".to_owned(), manifest.1.clone()), manifest, config, layer];

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry = Self { address: listener.local_addr().unwrap().to_string(), closed: Arc::default() };
        let closed = registry.closed.clone();
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .take_while(|_| !closed.load(Ordering::SeqCst))
                .for_each(|stream| drop(answer(stream, &files)));
        });
        registry
    }
}

fn answer(mut stream: TcpStream, files: &[(String, Vec<u8>)]) -> std::io::Result<()> {
    let mut reader = BufReader::new(stream.try_clone()?);
    // Docker tries TLS first.
    if !reader.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
        return stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    let head: Vec<String> = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = head[0].split(' ').nth(1).unwrap_or_default();
    let file = files.iter().find(|(name, _)| path.starts_with("/v2/tiny/") && path.ends_with(name));
    let (status, body) = match file {
        _ if !head.iter().any(|line| line.ends_with(LOGIN)) => ("401 Unauthorized", &[][..]),
        Some((_, bytes)) => ("200 OK", &bytes[..]),
        None => ("404 Not Found", &[][..]),
    };
    let headers = format!("WWW-Authenticate: Basic realm=\"test\"\r\nContent-Type: {MANIFEST}\r\nConnection: close");
    write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n", body.len())?;
    if head[0].starts_with("HEAD") { Ok(()) } else { stream.write_all(body) }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(&self.address);
    }
}
