//! Reads what torchrun reports about the exits of its ranks.

/// A limit on the distinct exit statuses that are remembered, so that a strange log cannot use up memory.
const MAX_CODES: usize = 16;

/// What the log has shown so far. As in torchrun's output, a negative status is the number of a signal.
#[derive(Default)]
pub struct ExitSummary {
    /// At least one rank failed.
    pub failed: bool,
    /// The distinct nonzero statuses of the ranks.
    pub codes: Vec<i32>,
    /// The rank that failed first, and its status.
    root_cause: Option<(u32, i32)>,
    /// torchrun itself sent SIGKILL to ranks that did not exit in time.
    pub sent_sigkill: bool,
    /// A rank called `sys.exit`, so any exception that it raises afterwards comes from cleaning up.
    pub saw_system_exit: bool,
    /// The "Root Cause" heading has been read, and the status below it has not.
    in_root_cause: bool,
    /// The rank whose entry in torchrun's list of failures is being read.
    current_rank: u32,
}

impl ExitSummary {
    pub fn read_line(&mut self, line: &str) {
        self.failed |= line.contains("ChildFailedError");
        self.sent_sigkill |= line.contains("forcefully exiting via");
        self.saw_system_exit |= line.contains("SystemExit");
        self.in_root_cause |= line.contains("Root Cause (first observed failure)");
        if let Some(rank) = number_after(line, "rank      :") {
            self.current_rank = rank;
        }
        let listed_code = number_after(line, "exitcode  :");
        if let Some(code) = listed_code
            && self.in_root_cause
        {
            self.root_cause = Some((self.current_rank, code));
            self.in_root_cause = false;
        }
        let code = listed_code
            .or_else(|| number_after(line, "failed (exitcode:"))
            .or_else(|| number_after(line, "SystemExit:"));
        if let Some(code) = code
            && code != 0
            && !self.codes.contains(&code)
            && self.codes.len() < MAX_CODES
        {
            self.failed = true;
            self.codes.push(code);
        }
    }

    /// The status of the rank that failed first.
    pub fn first_code(&self) -> Option<i32> {
        self.root_cause.map(|(_, code)| code)
    }

    /// A line of evidence that names the rank that failed first.
    pub fn describe(&self) -> Option<String> {
        self.root_cause.map(|(rank, code)| match code {
            ..0 => format!("torchrun saw rank {rank} fail first, by signal {}", code.unsigned_abs()),
            _ => format!("torchrun saw rank {rank} fail first, with status {code}"),
        })
    }
}

fn number_after<T: std::str::FromStr>(line: &str, marker: &str) -> Option<T> {
    let rest = line.split_once(marker)?.1.trim_start();
    rest.split(|character: char| !character.is_ascii_digit() && character != '-').next()?.parse().ok()
}
