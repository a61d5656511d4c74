//! Runs the host's systemd binary as PID 1 of a container, without any of the host's units.

use std::fs;
use std::process::Command;

use super::{Project, docker, eventually, image};

const BOOT: &str = "mount -t cgroup2 none /sys/fs/cgroup && \
                    exec setpriv --bounding-set=-sys_admin /usr/lib/systemd/systemd --system --log-target=console --default-standard-output=tty";

/// The units that systemd needs to shut down in order and then exit.
const SHUTDOWN: [(&str, &str); 2] = [
    ("halt.target", "[Unit]\nDefaultDependencies=no\nRequires=last.service\nAfter=last.service\nAllowIsolate=yes"),
    (
        "last.service",
        "[Unit]\nDefaultDependencies=no\nRequires=shutdown.target\nAfter=shutdown.target\nSuccessAction=exit-force\n[Service]\nType=oneshot\nExecStart=true",
    ),
];

/// A container that has booted systemd. Dropping it removes the container, which simulates a power cut.
pub struct Systemd {
    container: String,
}

impl Systemd {
    /// Boots systemd with the unit files in the folder `units`. The container has the project at its usual path, and
    /// trainctl in `/usr/local/bin`.
    pub fn boot(project: &Project, units: &str) -> Self {
        Self::boot_after(project, units, "true")
    }

    /// Like `boot`, but runs a shell script first. Only the script and the processes that it starts may mount file
    /// systems.
    pub fn boot_after(project: &Project, units: &str, script: &str) -> Self {
        let own = project.root().join("systemd");
        fs::create_dir_all(own.join("bin")).unwrap();
        fs::copy(project.binary(), own.join("bin/new")).unwrap();
        fs::rename(own.join("bin/new"), own.join("bin/trainctl")).unwrap();
        fs::write(own.join("passwd"), "root:x:0:0::/:/bin/sh\nmember:x:54321:0::/:/bin/sh\n").unwrap();
        for target in ["default", "sysinit", "basic", "shutdown", "timers"] {
            fs::write(own.join(format!("{target}.target")), "[Unit]\nDefaultDependencies=no\n").unwrap();
        }
        let docker_stand_in = format!(
            "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStop=touch \"{}/docker-stopped\"",
            project.dir.display()
        );
        for (name, unit) in SHUTDOWN.into_iter().chain([("docker.service", docker_stand_in.as_str())]) {
            fs::write(own.join(name), unit).unwrap();
        }
        let (root, boot) = (project.root(), format!("{script}\n{BOOT}"));
        let (own, dir) = (own.display(), root.display());
        let mounts = [
            "/usr:/usr:ro".to_owned(),
            format!("{own}/bin:/usr/local/bin:ro"),
            format!("{own}:/stubs:ro"),
            format!("{own}/passwd:/etc/passwd:ro"),
            format!("{units}:/units:ro"),
            format!("{units}:/etc/systemd/system:ro"),
            format!("{dir}:{dir}"),
        ];
        let options = "run -d -t --network=none --cgroupns=private --cap-add=SYS_ADMIN --security-opt=apparmor=unconfined \
                       --uts=host --stop-signal=SIGRTMIN+3 --tmpfs=/run --tmpfs=/run/lock -e container=docker -e SYSTEMD_UNIT_PATH=/units:/stubs";
        let image = image();
        let mounts = mounts.iter().flat_map(|mount| ["-v", mount]);
        let line: Vec<&str> = options.split_whitespace().chain(mounts).chain([&image, "sh", "-c", &boot]).collect();
        let systemd = Self { container: docker(&line) };
        eventually("systemd", || {
            let state = docker(&["inspect", "-f", "{{.State.Running}}", &systemd.container]);
            assert_eq!(state, "true", "systemd did not boot: {}", docker(&["logs", &systemd.container]));
            let asked =
                Command::new("docker").args(["exec", &systemd.container, "systemctl", "is-system-running"]).output();
            asked.unwrap().status.success().then_some(())
        });
        systemd
    }

    /// Shuts down cleanly, so that systemd stops each service in order.
    pub fn shut_down(&self) {
        docker(&["stop", "--time=200", &self.container]);
        assert_eq!(docker(&["inspect", "-f", "{{.State.ExitCode}}", &self.container]), "0");
    }

    /// Runs a command in the container, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn exec(&self, command: &[&str]) -> String {
        docker(&[&["exec", &self.container], command].concat())
    }
}

impl Drop for Systemd {
    #[expect(clippy::print_stderr, reason = "the test runner shows it with the failure")]
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(logs) = Command::new("docker").args(["logs", "--tail=30", &self.container]).output()
        {
            eprintln!("--- systemd\n{}", String::from_utf8_lossy(&logs.stdout));
        }
        let _ = Command::new("docker").args(["rm", "-f", &self.container]).output();
    }
}
