//! Checks that the network interfaces which the job's variables name exist on a node.

use crate::runtime::Variables;

/// These variables list prefixes of names, of which one must match. A leading `=` makes them whole names, and a leading
/// `^` excludes them instead.
const PREFIX_VARIABLES: [&str; 3] = ["NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "MCCL_SOCKET_IFNAME"];
/// These variables list whole names, which must all exist.
const NAME_VARIABLES: [&str; 2] = ["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"];

/// Returns a problem for each variable in `env` that does not match the node's `interfaces`.
pub fn missing(env: &Variables, interfaces: &[&str]) -> Vec<String> {
    // An empty list means that the interfaces could not be read.
    if interfaces.is_empty() {
        return Vec::new();
    }
    env.iter()
        .filter(|(variable, value)| !is_satisfied(variable, value, interfaces))
        .map(|(variable, value)| {
            format!("{variable} is {value}, and there is no such interface; choose among {}", interfaces.join(", "))
        })
        .collect()
}

fn is_satisfied(variable: &str, value: &str, interfaces: &[&str]) -> bool {
    if value.is_empty() {
        true
    } else if NAME_VARIABLES.contains(&variable) {
        value.split(',').all(|name| interfaces.contains(&name))
    } else if !PREFIX_VARIABLES.contains(&variable) || value.starts_with('^') {
        true
    } else if let Some(names) = value.strip_prefix('=') {
        names.split(',').any(|name| interfaces.contains(&name))
    } else {
        value.split(',').any(|prefix| interfaces.iter().any(|name| name.starts_with(prefix)))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_library_is_held_to_its_own_rules() {
        let is_refused = |variable: &str, value: &str| {
            !super::missing(&[(format!("{variable}_SOCKET_IFNAME"), value.to_owned())].into(), &["lo", "bond0"])
                .is_empty()
        };
        let fine = [("NCCL", "ib,bond"), ("HCCL", "^docker"), ("MCCL", "=bond0"), ("GLOO", "bond0"), ("MY", "eth0")];
        let wrong = [("NCCL", "eth"), ("MCCL", "=bond"), ("GLOO", "bond"), ("GLOO", "lo,eth0")];
        assert!(!fine.iter().any(|(variable, value)| is_refused(variable, value)));
        assert!(wrong.iter().all(|(variable, value)| is_refused(variable, value)));
    }
}
