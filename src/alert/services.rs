//! What each chat service takes and answers.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::Url;
use ring::hmac;
use serde_json::{Value, json};

use crate::config::{AlertConfig, AlertKind};

/// In bytes. It is WeCom's limit, and the lowest.
const LONGEST_TEXT: usize = 2048;
/// The codes with which Feishu, DingTalk and WeCom say that they are busy, or that messages come too fast.
const TRY_LATER: [i64; 6] = [-1, 11232, 130_101, 410_100, 660_026, 45009];

/// `None` for what is no chat. DingTalk's signature goes into `url`.
pub fn body(alert: &AlertConfig, text: &str, url: &mut Url, now: Timestamp) -> Option<Value> {
    let cut = |text: &str| text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned();
    // These read `<at user_id="all">` and `<@name>` even in plain text, and have no way to escape them.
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

/// Three of them refuse in the body, mostly with status 200. Returns why, and whether to try again.
pub fn refusal(kind: AlertKind, answer: &Value) -> Option<(String, bool)> {
    let (code, message) = match kind {
        AlertKind::Feishu => ("code", "msg"),
        AlertKind::DingTalk | AlertKind::WeCom => ("errcode", "errmsg"),
        _ => return None,
    };
    let code = answer[code].as_i64().filter(|code| *code != 0)?;
    // Feishu has one code for this and for a bad request.
    let is_too_fast = answer[message].as_str().is_some_and(|message| message.contains("too many"));
    Some((format!("it answers {code}, {}", answer[message]), is_too_fast || TRY_LATER.contains(&code)))
}
