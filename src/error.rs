//! The errors that have an exit status of their own. Every other error makes trainctl exit with status 1.

/// An error that scripts can recognise by trainctl's exit status. Each variant holds the message for the user.
#[derive(Debug, thiserror::Error)]
pub enum ExitError {
    /// The command line or the config is wrong. The exit status is 2.
    #[error("{0}")]
    Usage(String),
    /// The run is not in a state in which the command can work. The exit status is 3.
    #[error("{0}")]
    WrongState(String),
    /// The run that the command was waiting for has failed. The exit status is 4.
    #[error("{0}")]
    RunFailed(String),
}

/// Returns the status with which trainctl exits after `error`.
pub fn exit_status(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        None => 1,
        Some(ExitError::Usage(_)) => 2,
        Some(ExitError::WrongState(_)) => 3,
        Some(ExitError::RunFailed(_)) => 4,
    }
}
