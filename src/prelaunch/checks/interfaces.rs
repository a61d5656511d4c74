//! The network interfaces that the job's variables name.

use crate::runtime::Variables;

/// These take prefixes, `=` for whole names, and `^` to leave out. Gloo takes whole names alone.
const BY_PREFIX: [&str; 3] = ["NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME", "MCCL_SOCKET_IFNAME"];
const BY_NAME: [&str; 2] = ["GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"];

pub fn missing(env: &Variables, interfaces: &[&str]) -> Vec<String> {
    let is_wrong = |(variable, value): &(&String, &String)| {
        let has = |name: &str| interfaces.contains(&name);
        match value.strip_prefix('=') {
            _ if value.is_empty() || interfaces.is_empty() => false,
            _ if BY_NAME.contains(&variable.as_str()) => !value.split(',').all(has),
            _ if !BY_PREFIX.contains(&variable.as_str()) || value.starts_with('^') => false,
            Some(names) => !names.split(',').any(has),
            None => !value.split(',').any(|prefix| interfaces.iter().any(|name| name.starts_with(prefix))),
        }
    };
    let say = |(variable, value)| {
        format!("{variable} is {value}, and there is no such interface; choose among {}", interfaces.join(", "))
    };
    env.iter().filter(is_wrong).map(say).collect()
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
