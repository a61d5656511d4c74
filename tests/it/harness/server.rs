//! An HTTP server on loopback, with responses that the test supplies.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// A request that the server received.
#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    headers: Vec<String>,
    pub body: Vec<u8>,
    /// The number of earlier requests for the same path.
    pub tries: usize,
}

impl Request {
    /// Returns a header's value. The name is case-sensitive.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// A running server, which records every request. Dropping it stops the server.
pub struct Server {
    /// The base URL, such as `http://127.0.0.1:40123`.
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
    is_over: Arc<AtomicBool>,
}

impl Server {
    /// Starts a server on a free port. `answer` returns the raw bytes of each response, after which the connection is
    /// closed.
    pub fn start(answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
            is_over: Arc::default(),
        };
        let (requests, is_over, answer) = (server.requests.clone(), server.is_over.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten().take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let mut reader = BufReader::new(&stream);
                let headers: Vec<String> =
                    (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let Some(path) = headers.first().and_then(|line| line.split(' ').nth(1)).map(str::to_owned) else {
                    continue;
                };
                let mut requests = requests.lock().unwrap();
                let tries = requests.iter().filter(|earlier| earlier.path == path).count();
                let mut request = Request { tries, path, headers, body: Vec::new() };
                let length = request.header("content-length").map_or(0, |length| length.parse().unwrap());
                let _ = reader.take(length).read_to_end(&mut request.body);
                requests.push(request.clone());
                let answer = answer.clone();
                std::thread::spawn(move || stream.write_all(&answer(&request)));
            }
        });
        server
    }

    /// Returns the requests so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// Builds a raw response. Each line of `headers` must end with CRLF.
    pub fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
        [
            format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n", body.len())
                .as_bytes(),
            body,
        ]
        .concat()
    }

    /// Builds a file server's response, which honours a `Range` header and has `version` as its `ETag`.
    pub fn file(request: &Request, version: &str, body: &[u8]) -> Vec<u8> {
        let (tag, length) = (format!("ETag: \"{version}\"\r\n"), body.len());
        let Some((first, last)) =
            request.header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'))
        else {
            return Self::reply(200, &tag, body);
        };
        match (first.parse().unwrap(), last.parse().unwrap_or(length).min(length - 1)) {
            (first, _) if first >= length => Self::reply(416, &format!("Content-Range: bytes */{length}\r\n"), b""),
            (first, last) => {
                Self::reply(206, &format!("{tag}Content-Range: bytes {first}-{last}/{length}\r\n"), &body[first..=last])
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        let _ = TcpStream::connect(self.address.trim_start_matches("http://"));
    }
}
