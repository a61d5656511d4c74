//! Leads the user from `trainctl stop` and `trainctl resume`, which do not exist, to the command that they mean.
//!
//! They are deliberately not aliases. `stop` could mean either of two commands, and the wrong guess would lose work.

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

const INSTEAD_OF_STOP: &str = "\
there is no `stop` command, so nothing was stopped. Use one of these:

  trainctl graceful-stop   saves and verifies a checkpoint first, so that no steps are lost
  trainctl kill            ends the job at once, and loses the steps since the last checkpoint
";

const INSTEAD_OF_RESUME: &str = "\
there is no `resume` command, so nothing was launched. Use this:

  trainctl start   resumes a stopped or failed run from its newest good checkpoint
";

/// Replaces clap's error for `stop` or `resume` with advice. The exit status stays 2, and other errors are unchanged.
pub fn improve(error: Error) -> Error {
    let advice = match error.get(ContextKind::InvalidSubcommand) {
        Some(ContextValue::String(name)) if name == "stop" => INSTEAD_OF_STOP,
        Some(ContextValue::String(name)) if name == "resume" => INSTEAD_OF_RESUME,
        _ => return error,
    };
    Error::raw(ErrorKind::InvalidSubcommand, advice)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::manual;

    fn error_of(command_line: &str) -> Error {
        improve(manual::command().try_get_matches_from(command_line.split(' ')).unwrap_err())
    }

    #[test]
    fn stop_and_resume_lead_to_the_right_command() {
        for command_line in ["trainctl stop", "trainctl stop --timeout 5m --json", "trainctl -c run.toml stop --help"] {
            let error = error_of(command_line);
            let message = error.to_string();
            assert_eq!(error.exit_code(), 2);
            assert!(message.contains("trainctl graceful-stop") && message.contains("trainctl kill"), "{message}");
        }
        for command_line in ["trainctl resume", "trainctl resume --foreground -- train.train_iters=10"] {
            let error = error_of(command_line);
            assert_eq!(error.exit_code(), 2);
            assert!(error.to_string().contains("trainctl start"), "{error}");
        }
    }

    #[test]
    fn stop_and_resume_are_not_commands() {
        let root = manual::command();
        assert!(root.find_subcommand("stop").is_none() && root.find_subcommand("resume").is_none());
    }

    #[test]
    fn other_mistakes_keep_their_message() {
        assert!(error_of("trainctl statsu").to_string().contains("unrecognized subcommand 'statsu'"));
    }
}
