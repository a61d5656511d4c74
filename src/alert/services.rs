//! The request and response formats of the chat services: Slack, Feishu, DingTalk and WeCom.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::Url;
use ring::hmac;
use serde_json::{Value, json};

use crate::config::{AlertConfig, AlertKind};

/// A message is cut to this length. It is WeCom's limit, which is the lowest of the four.
const MAX_TEXT_BYTES: usize = 2048;
/// The codes with which Feishu, DingTalk and WeCom say that they are busy, or that messages come too fast.
const TRY_LATER: [i64; 6] = [-1, 11232, 130_101, 410_100, 660_026, 45009];

/// A chat service's refusal to take a message.
pub struct Rejection {
    pub why: String,
    /// The same message may be accepted later.
    pub is_transient: bool,
}

/// The JSON to post to a chat service, or `None` if the alert does not go to one. DingTalk's signature is added to
/// `url`.
pub fn body(alert: &AlertConfig, text: &str, url: &mut Url, now: Timestamp) -> Option<Value> {
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
    // All but Slack treat `<at user_id="all">` or `<@name>` as a mention even in plain text, and offer no escape. Text
    // from a job's log must not notify anyone.
    let plain = cut(&text.replace('<', "‹").replace('>', "›"));
    Some(match alert.kind {
        AlertKind::Slack => {
            let text = cut(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            json!({ "text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false })
        }
        AlertKind::Feishu => {
            let mut body = json!({ "msg_type": "text", "content": { "text": plain } });
            if let Some(secret) = &alert.secret {
                let seconds = now.as_second().to_string();
                body["sign"] = sign(&format!("{seconds}\n{secret}"), "").into();
                body["timestamp"] = seconds.into();
            }
            body
        }
        AlertKind::DingTalk | AlertKind::WeCom => {
            if let Some(secret) = &alert.secret {
                let millis = now.as_millisecond().to_string();
                let sign = sign(secret, &format!("{millis}\n{secret}"));
                url.query_pairs_mut().append_pair("timestamp", &millis).append_pair("sign", &sign);
            }
            json!({ "msgtype": "text", "text": { "content": plain } })
        }
        AlertKind::Webhook | AlertKind::Command => return None,
    })
}

fn sign(key: &str, message: &str) -> String {
    BASE64_STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), message.as_bytes()))
}

/// Reads a rejection from a response's body. Feishu, DingTalk and WeCom put it there, mostly with HTTP status 200.
pub fn rejection(kind: AlertKind, answer: &Value) -> Option<Rejection> {
    let (code, message) = match kind {
        AlertKind::Feishu => ("code", "msg"),
        AlertKind::DingTalk | AlertKind::WeCom => ("errcode", "errmsg"),
        _ => return None,
    };
    let code = answer[code].as_i64().filter(|code| *code != 0)?;
    // Feishu uses one code for its rate limit and for a bad request, so only the message tells them apart.
    let is_too_fast = answer[message].as_str().is_some_and(|message| message.contains("too many"));
    Some(Rejection {
        why: format!("it answers {code}, {}", answer[message]),
        is_transient: is_too_fast || TRY_LATER.contains(&code),
    })
}
