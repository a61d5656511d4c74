//! Takes the secrets out of source code and of command lines, before they are stored beside the checkpoints.

use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::config::Config;
use crate::store;
use crate::text::{self, HIDDEN};

/// A shorter value, such as `1` or `true`, would match all over the text.
const MIN_KNOWN_SECRET_CHARS: usize = 6;
/// A file whose name contains one of these is left out as a whole.
const SECRET_FILE_WORDS: [&str; 6] = ["secret", "credential", "password", ".env", "api_key", "apikey"];

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}

/// The tokens of Hugging Face, GitHub, GitLab, Slack, OpenAI, Weights & Biases and AWS, and JSON web tokens.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    regex(concat!(
        r"\b(hf_[A-Za-z0-9]{20,}|(gh[pousr]_|github_pat_|glpat-|xox[abp]-|sk-|wandb_v1_)[\w-]{20,}",
        r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w.-]+)"
    ))
});
/// Each pattern's first group is what comes before the secret.
static AFTER_PREFIX: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [
        regex(r#"(://)[^/\s'"]+(@)"#),
        regex(r#"(?i)(\bbearer |wandb login |[?&](?:sig|signature|x-amz-signature|token)=)[^\s'"&{$]{8,}()"#),
        regex(r#"(https://[^\s'"]*(?:hooks\.slack\.com|/hook|/webhooks?)/)[^\s'"]+()"#),
    ]
});
/// A name with a quoted value, as in `key = "x"`, `key: str = "x"`, `env["KEY"] = "x"` and `get("KEY", "x")`.
static QUOTED: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"([\w.-]+)(?:["']\]?\s*[=:,]|\s*:\s*\w+\s*=|\s*[=:])\s*[rbf]?("[^"]+"|'[^']+')"#));
/// A name with a bare value, as in a shell's `KEY=x` and `--key x`, or YAML's `key: x`.
static BARE: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"(--[\w.-]+ +|[\w.-]+(?::-| *= *|: +))([^\s'"$<{\[(-][^\s'"}]*)"#));

/// Hides the run's own secrets wherever they occur, and whatever else looks like a secret.
pub struct Redactor {
    known: Vec<String>,
}

impl Redactor {
    pub fn for_run(config: &Config) -> Self {
        let mut known = store::secret_variables(config);
        known.retain(|value| !value.starts_with('/'));
        known.extend(config.alert.iter().flat_map(|alert| [&alert.url, &alert.secret]).flatten().cloned());
        known.retain(|secret| secret.len() >= MIN_KNOWN_SECRET_CHARS);
        Self { known }
    }

    /// Hides the secrets in a command line, including one that is nested in a value, as in `--set=api_key=x`.
    pub fn arguments(&self, arguments: &[String]) -> Vec<String> {
        let hide_nested = |word: String| {
            let is_secret = |at: &usize| {
                let name = word[..*at].rsplit(|character: char| "=,; {[".contains(character)).next();
                text::looks_secret(name.unwrap_or_default(), "")
            };
            match word.match_indices('=').map(|(at, _)| at).find(is_secret) {
                Some(at) => format!("{}={HIDDEN}", &word[..at]),
                None => word.clone(),
            }
        };
        Config::arguments_without_secrets(arguments).into_iter().map(|word| hide_nested(self.unnamed(&word))).collect()
    }

    /// Hides the secrets that can be recognised with no name beside them.
    fn unnamed(&self, word: &str) -> String {
        let mut word = self.known.iter().fold(word.to_owned(), |word, secret| word.replace(secret, HIDDEN));
        for pattern in AFTER_PREFIX.iter() {
            word = pattern.replace_all(&word, format!("${{1}}{HIDDEN}${{2}}")).into_owned();
        }
        TOKEN.replace_all(&word, HIDDEN).into_owned()
    }

    /// Hides the secrets in a unified diff. It keeps every line, so the hunks' counts stay right.
    pub(super) fn diff(&self, diff: &str) -> String {
        let mut redacted = String::new();
        let mut is_python = false;
        let mut is_in_private_key = false;
        for line in diff.split_inclusive('\n') {
            if line.starts_with("diff --git ") {
                is_python = line.trim_end().trim_end_matches('"').ends_with(".py");
                is_in_private_key = false;
            }
            is_in_private_key |= line.contains("-----BEGIN") && line.contains("PRIVATE KEY");
            if is_in_private_key && let Some(mark) = line.chars().next().filter(|mark| "+- ".contains(*mark)) {
                redacted += &format!("{mark}{HIDDEN}\n");
            } else {
                redacted += &self.line(line, is_python);
            }
            is_in_private_key &= !line.contains("-----END");
        }
        redacted
    }

    fn line(&self, line: &str, is_python: bool) -> String {
        let hide_value = |found: &Captures<'_>| {
            let (whole, value) = (&found[0], &found[2]);
            if !text::looks_secret(&found[1], "") {
                return whole.to_owned();
            }
            let quote = if value.starts_with(['"', '\'']) { &value[..1] } else { "" };
            format!("{}{quote}{HIDDEN}{quote}", &whole[..whole.len() - value.len()])
        };
        let line = QUOTED.replace_all(&self.unnamed(line), hide_value).into_owned();
        // In Python a bare value is an expression, as in `sorted(names, key=len)`, except in a comment.
        let bare_from = if is_python { line.find('#').unwrap_or(line.len()) } else { 0 };
        format!("{}{}", &line[..bare_from], BARE.replace_all(&line[bare_from..], hide_value))
    }
}

/// Whether a file's name says that it holds secrets.
pub fn is_secret_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    SECRET_FILE_WORDS.iter().any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(file: &str, line: &str) -> String {
        let redactor = Redactor { known: vec!["hunter2-known".to_owned()] };
        let diff = redactor.diff(&format!("diff --git a/{file} b/{file}\n+{line}\n"));
        diff.split_once("\n+").unwrap().1.trim_end().to_owned()
    }

    #[test]
    fn secrets_are_hidden_in_each_form_that_code_gives_them() {
        let cases = [
            ("a.py", r#"wandb.login(key="hunter2")"#),
            ("a.py", r#"os.environ["HF_TOKEN"] = 'hunter2'"#),
            ("a.py", r#"password: str = "hunter2""#),
            ("a.py", r#"get("API_KEY", "hunter2")"#),
            ("a.py", r#"x = 1  # HF_TOKEN=hunter2"#),
            ("a.py", r#"login("hunter2-known")"#),
            ("a.py", r#"login("hf_hunter2hunter2hunter2hunter2")"#),
            ("a.py", r#"url = "https://me:hunter2@host/x""#),
            ("a.py", "pem = '''-----BEGIN RSA PRIVATE KEY-----\n+hunter2\n+-----END RSA PRIVATE KEY-----'''"),
            ("a.sh", "export WANDB_API_KEY=hunter2"),
            ("a.sh", "run --lr 1 --hf-token hunter2"),
            ("a.sh", "X=${HF_TOKEN:-hunter2}"),
            ("a.yaml", "  api_key: hunter2"),
            ("a.json", r#"{"a": "b", "secret": "hunter2"}"#),
        ];
        for (file, line) in cases {
            let shown = redacted(file, line);
            assert!(!shown.contains("hunter2") && shown.contains(HIDDEN), "{shown}");
        }
    }

    #[test]
    fn ordinary_code_is_kept() {
        for (file, line) in [
            ("a.py", "sorted(names, key=len)"),
            ("a.py", r#"tokenizer = "训练/glm""#),
            ("a.sh", "export HF_TOKEN=$TOKEN LR=3e-4"),
            ("a.yaml", "max_tokens: 4096"),
        ] {
            assert_eq!(redacted(file, line), line);
        }
    }
}
