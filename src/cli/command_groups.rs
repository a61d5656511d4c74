//! Lists the commands under headings in `trainctl --help`, which clap cannot do for subcommands.

use clap::Command;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Start here", &["init", "check", "start", "status", "graceful-stop"]),
    ("Watch a run", &["top", "logs", "events", "dashboard", "report", "runs", "wait", "metrics"]),
    ("Change a run", &["restart", "save", "lr", "skip", "rollback", "fork"]),
    ("When something is wrong", &["explain", "stacks", "kill"]),
    ("Data and checkpoints", &["prepare", "prewarm", "data", "checkpoints", "prune", "export"]),
    ("Set up", &["demo", "plan", "drill", "attach", "install", "test-alerts"]),
    ("For editors and shells", &["schema", "completions", "man-pages"]),
];

pub fn apply(root: Command) -> Command {
    let (heading, literal) = (*root.get_styles().get_header(), *root.get_styles().get_literal());
    let width = root.get_subcommands().map(|command| command.get_name().len()).max().unwrap_or(0);
    let mut list = String::new();
    for (title, names) in GROUPS {
        list += &format!("{heading}{title}:{heading:#}\n");
        for command in names.iter().filter_map(|name| root.find_subcommand(name)) {
            let about = command.get_about().cloned().unwrap_or_default();
            list += &format!("  {literal}{:width$}{literal:#}  {about}\n", command.get_name());
        }
        list.push('\n');
    }
    root.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{list}`trainctl help COMMAND` explains a command, with \
         examples.\n\n{heading}Options:{heading:#}\n{{options}}{{after-help}}"
    ))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_is_in_exactly_one_group() {
        let root = crate::cli::Cli::command();
        let mut visible: Vec<&str> =
            root.get_subcommands().filter(|command| !command.is_hide_set()).map(Command::get_name).collect();
        let mut grouped = GROUPS.map(|(_, names)| names).concat();
        visible.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, visible);
    }
}
