//! What torchrun says of its ranks' ends.

#[derive(Default)]
pub struct Summary {
    pub failed: bool,
    pub codes: Vec<i32>,
    /// The rank that failed first, and its status.
    pub root: Option<(u32, i32)>,
    /// torchrun itself used SIGKILL, on ranks that would not go.
    pub forced: bool,
    /// A rank left by `sys.exit`, so that what it raises afterwards comes of tidying up.
    pub saw_an_exit: bool,
    in_root_cause: bool,
    rank: u32,
}

impl Summary {
    pub fn read_line(&mut self, line: &str) {
        self.failed |= line.contains("ChildFailedError");
        self.forced |= line.contains("forcefully exiting via");
        self.saw_an_exit |= line.contains("SystemExit");
        self.in_root_cause |= line.contains("Root Cause (first observed failure)");
        self.rank = number_after(line, "rank      :").unwrap_or(self.rank);
        let listed = number_after(line, "exitcode  :");
        if let Some(code) = listed.filter(|_| std::mem::take(&mut self.in_root_cause)) {
            self.root = Some((self.rank, code));
        }
        let code =
            listed.or_else(|| number_after(line, "failed (exitcode:")).or_else(|| number_after(line, "SystemExit:"));
        if let Some(code) = code.filter(|code| *code != 0 && !self.codes.contains(code) && self.codes.len() < 16) {
            self.failed = true;
            self.codes.push(code);
        }
    }

    pub fn describe(&self) -> Option<String> {
        self.root.map(|(rank, code)| match code {
            ..0 => format!("torchrun saw rank {rank} fail first, by signal {}", code.unsigned_abs()),
            _ => format!("torchrun saw rank {rank} fail first, with status {code}"),
        })
    }
}

fn number_after<T: std::str::FromStr>(line: &str, marker: &str) -> Option<T> {
    let rest = line.split_once(marker)?.1.trim_start();
    rest.split(|character: char| !character.is_ascii_digit() && character != '-').next()?.parse().ok()
}
