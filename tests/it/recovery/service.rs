//! Tests the systemd service that `install` writes, under real systemd in a container.

use std::fs;

use super::*;

struct Host<'a> {
    project: &'a Project,
    systemd: Systemd,
    unit: String,
}

impl<'a> Host<'a> {
    /// Boots systemd with the service installed, and enabled if `is_enabled` is set.
    fn boot(project: &'a Project, is_enabled: bool) -> Self {
        let root = project.dir.join("root");
        let said = project.ok("install --root root").says("daemon-reload").stdout;
        let unit =
            said.split_whitespace().find(|word| word.contains("trainctl@")).unwrap().trim_matches('\'').to_owned();
        let units = root.join("etc/systemd/system");
        if is_enabled && fs::create_dir(units.join("default.target.wants")).is_ok() {
            std::os::unix::fs::symlink("../trainctl@.service", units.join("default.target.wants").join(&unit)).unwrap();
            fs::write(units.join("multi-user.target"), "[Unit]").unwrap();
            std::os::unix::fs::symlink("default.target.wants", units.join("multi-user.target.wants")).unwrap();
        }
        Self { project, systemd: Systemd::boot(project, units.to_str().unwrap()), unit }
    }

    fn systemctl(&self, verb: &str) {
        self.systemd.exec(&["systemctl", verb, &self.unit]);
    }

    fn show(&self, property: &str) -> String {
        self.systemd.exec(&["systemctl", "show", "--value", "-p", property, &self.unit])
    }

    #[track_caller]
    fn until(&self, property: &str, text: &str) {
        eventually(text, || self.show(property).contains(text).then_some(()));
    }

    fn trainctl(&self, command: &str) -> String {
        self.systemd.exec(&["trainctl", command, "--json", "-c", self.project.dir.to_str().unwrap()])
    }

    #[track_caller]
    fn until_training(&self, attempt: u64) {
        self.until("StatusText", &format!("training, attempt {attempt}, step"));
    }
}

/// Creates a project whose service has `settings` as a drop-in.
fn installed(options: &[&str], settings: &str) -> Project {
    let project = Project::scripted_in(Process, "训练 run-1", options);
    project.write("root/etc/systemd/system/trainctl@.service.d/test.conf", format!("[Service]\n{settings}"));
    project.owned_by_non_root()
}

#[test]
fn docker_as_root_real_systemd_reloads_revives_and_stops_the_supervisor() {
    let project = installed(&[], "");
    let host = Host::boot(&project, false);
    host.systemctl("start");
    host.until_training(1);
    let supervisor = host.show("MainPID");
    let rank = project.processes().into_iter().find(|pid| command_line(*pid).contains(" -u trainer.py")).unwrap();
    assert!(!fs::read_to_string(format!("/proc/{rank}/environ")).unwrap().contains("NOTIFY_SOCKET"));

    // Replace the binary as a package manager does, by renaming a new file over it.
    fs::copy(project.binary(), project.dir.with_file_name("new")).unwrap();
    fs::rename(project.dir.with_file_name("new"), project.binary()).unwrap();
    host.systemctl("reload");
    project.until_event("adopted", 1);
    assert_eq!(host.show("MainPID"), supervisor);

    host.systemd.exec(&["sh", "-c", &format!("kill -KILL {supervisor}")]);
    project.until_event("adopted", 2);
    host.until_training(1);

    project.hold("save");
    host.systemd.exec(&["systemctl", "stop", "--no-block", &host.unit]);
    project.until_held("save");
    assert_eq!(
        (host.show("ActiveState").as_str(), host.show("TimeoutStopUSec").as_str()),
        ("deactivating", "infinity")
    );
    project.release("save");
    host.until("ActiveState", "inactive");
    assert_eq!(saved_step(&project, &project.status()["receipt"]), project.trained());
    assert_eq!(project.lines("launches"), ["0"]);

    let said = host.systemd.exec(&["sh", "-c", "trainctl start -c \"$0\" 2>&1", project.dir.to_str().unwrap()]);
    assert!(said.contains(&format!("systemctl start '{}'", host.unit)), "{said}");
}

#[test]
fn docker_as_root_real_systemd_resumes_after_a_boot_only_what_no_operator_stopped() {
    let project = installed(&["--save-interval=10"], "User=member");
    project.configure(toml! { restart.max_without_progress = 3 });
    let host = Host::boot(&project, true);
    host.until_training(1);
    project.hold("save");
    project.until_held("save");
    std::thread::scope(|threads| {
        threads.spawn(|| host.systemd.shut_down());
        project.until_event("signalled", 1);
        assert!(!project.exists("docker-stopped"), "Docker went before the save was done");
        project.release("save");
    });
    assert!(project.exists("docker-stopped"));
    let saved = saved_step(&project, &project.status()["receipt"]);

    // The run resumes from its config snapshot, so this broken config has no effect.
    let config = project.read("trainctl.toml");
    project.configure(toml! { job.args = ["{{checkpoints.dir}}", "--no-such-option"] });
    let host = Host::boot(&project, true);
    host.until_training(2);
    project.write("trainctl.toml", &config);
    assert_eq!(project.lines("launches"), ["0".to_owned(), saved.to_string()]);
    // Simulate a power cut.
    drop(host);
    let host = Host::boot(&project, true);
    host.until_training(3);

    host.trainctl("graceful-stop");
    host.until("ActiveState", "inactive");
    host.systemd.shut_down();
    let host = Host::boot(&project, true);
    host.until("ActiveState", "inactive");
    host.systemd.exec(&["systemctl", "start", "multi-user.target"]);
    host.until("ActiveState", "inactive");
    assert_eq!(project.lines("launches").len(), 3);
    host.systemctl("start");
    host.until_training(4);

    host.systemctl("stop");
    project.write("trainctl.toml", config.replace("--save-interval=10", "--no-such-option"));
    host.systemctl("start");
    host.until("ActiveState", "failed");
    assert_eq!((host.show("ExecMainStatus").as_str(), host.show("NRestarts").as_str()), ("4", "0"));
    drop(host);
    let host = Host::boot(&project, true);
    host.until("ActiveState", "inactive");
    assert_eq!(project.status()["attempt"], 5);
}

#[test]
fn docker_as_root_real_systemd_takes_over_from_a_command_and_replaces_a_frozen_supervisor() {
    let project = installed(&[], "WatchdogSec=4\nTimeoutAbortSec=1");
    // Let the user create the run's files before root starts it.
    project.ok("check");
    let host = Host::boot(&project, false);
    host.trainctl("start");
    host.systemctl("start");
    host.until_training(1);
    host.systemd.exec(&["sh", "-c", &format!("kill -STOP {}", host.show("MainPID"))]);
    project.until_event("adopted", 2);
    host.until_training(1);
    assert_eq!((host.show("NRestarts").as_str(), project.lines("launches").len()), ("1", 1));

    // A manual start is not undone by a service stop that is in progress.
    host.systemctl("stop");
    host.trainctl("start");
    project.until_event("training_began", 2);
    project.hold("save");
    std::thread::scope(|threads| {
        threads.spawn(|| host.trainctl("graceful-stop"));
        project.until_event("signalled", 2);
        host.systemctl("start");
        project.release("save");
    });
    host.until_training(3);
}

#[test]
fn docker_as_root_real_systemd_remembers_a_preparation_and_reports_one_that_fails() {
    let project = installed(&[], "");
    let step = "echo >> began; while [ -e hold-prepare ]; do sleep 0.05; done; exit 1";
    project.hold("prepare");
    project.configure(toml! {
        prepare = [{ name = "convert", command = ["sh", "-c", step] }]
        alert = [{ kind = "command", command = ["sh", "-c", "cat >> told"] }]
    });
    let until_began = |times| eventually("the step", || (project.lines("began").len() == times).then_some(()));
    let host = Host::boot(&project, true);
    until_began(1);
    host.systemctl("stop");
    host.systemd.shut_down();
    let host = Host::boot(&project, true);
    host.until("ActiveState", "inactive");
    host.systemctl("start");
    until_began(2);
    host.systemd.shut_down();
    let host = Host::boot(&project, true);
    until_began(3);
    project.release("prepare");
    host.until("ActiveState", "failed");
    assert!(matches!(&project.lines("told")[..], [told] if told.contains("halted") && told.contains("convert")));
}

#[test]
fn install_writes_a_cron_line_that_runs_and_replaces_no_file_of_the_users() {
    let project = Project::scripted_in(Process, "50% of it's run", &["--steps=30", "--save-interval=10"]);
    project.ok("start --foreground");
    project.configure(toml! { checkpoints.keep_last = 1 }).until_at_rest();
    project.ok("install --cron --root root");
    let file = fs::read_dir(project.dir.join("root/etc/cron.d")).unwrap().next().unwrap().unwrap();
    let line = fs::read_to_string(file.path())
        .unwrap()
        .lines()
        .last()
        .unwrap()
        .splitn(7, ' ')
        .last()
        .unwrap()
        .replace(r"\%", "%");
    assert!(project.shell("/bin/sh").env_clear().current_dir("/").args(["-c", &line]).status().unwrap().success());
    assert_eq!(project.steps_on_disk(), [30]);
    assert!(project.read(".runtime/trainctl/supervisor.log").contains("ckpt/iter_0000020\n"));
    let drop_in = glob::glob(&format!("{}/root/**/10-run.conf", project.dir.display())).unwrap().next().unwrap();
    let drop_in = fs::read_to_string(drop_in.unwrap()).unwrap();
    assert!(drop_in.contains("\nUser=") && drop_in.contains("50%% of it's run/ckpt\""), "{drop_in}");
    let ask_needrestart = "do './root/etc/needrestart/conf.d/trainctl.conf'; \
        exit !grep { 'trainctl@a.service' =~ $_ && !$nrconf{override_rc}{$_} } keys %{$nrconf{override_rc}}";
    assert!(project.shell("perl").args(["-e", ask_needrestart]).status().unwrap().success());
    project.write("root/etc/systemd/system/trainctl@.service", "[Service]");
    project.run("install --root root").exits(1).says("move it away");
}

#[test]
fn install_keeps_a_linked_config_in_the_runs_folder() {
    let project = Project::scripted(Process, &[]);
    project.write("../configs/a.toml", project.read("trainctl.toml"));
    project.remove("trainctl.toml");
    std::os::unix::fs::symlink("../configs/a.toml", project.dir.join("trainctl.toml")).unwrap();
    project.ok("install --root root");
    let drop_in = project.glob("root/**/10-run.conf").pop().unwrap();
    assert!(drop_in.parent().unwrap().to_str().unwrap().ends_with("-run.service.d"), "{drop_in:?}");
    let drop_in = fs::read_to_string(drop_in).unwrap();
    assert!(drop_in.contains("/run/ckpt") && !drop_in.contains("configs"), "{drop_in}");
}

#[test]
fn slow_docker_as_root_real_systemd_takes_up_a_queued_run_after_a_power_cut() {
    let project = installed(&[], "");
    project
        .restart_at_once()
        .write("second.toml", "extends = 'trainctl.toml'\nname = 'second'\ncheckpoints.dir = 'ckpt-second'");
    let host = Host::boot(&project, true);
    host.until_training(1);
    let second = project.dir.join("second.toml");
    host.systemd.exec(&["trainctl", "start", "--after", "scripted", "-c", second.to_str().unwrap()]);
    drop(host);

    let host = Host::boot(&project, true);
    host.until_training(2);
    assert!(!project.exists("ckpt-second"));
    project.write("finish", "");
    eventually("the second run's save", || project.exists("ckpt-second/latest_train_state.pt").then_some(()));
}

#[test]
fn slow_docker_as_root_real_systemd_of_a_user_saves_at_a_logout_and_resumes_at_a_login() {
    let mut project = Project::scripted_in(Process, "训练 run-1", &["--save-interval=10"]).owned_by_non_root();
    let home = project.dir.join("home").display().to_string();
    project.env.extend([("HOME".to_owned(), home.clone()), ("XDG_CONFIG_HOME".to_owned(), String::new())]);
    project.restart_at_once().configure(toml! { checkpoints.keep_last = 1 });
    let enable = project.ok("install --user").says("enable-linger").says("two minutes").stdout;
    // This stands in for the `user@.service` that a login starts.
    project.write(
        "units/login.service",
        format!(
            "[Service]\nType=notify\nUser=member\nDelegate=yes\nKillMode=mixed\nRuntimeDirectory=member\n\
             Environment=XDG_RUNTIME_DIR=/run/member \"HOME={home}\"\nExecStart=/usr/lib/systemd/systemd --user"
        ),
    );
    let systemd = Systemd::boot(&project, project.dir.join("units").to_str().unwrap());
    let login = |verb| systemd.exec(&["systemctl", verb, "login.service"]);
    let as_member = |line: &str| {
        let become_member = "setpriv --reuid=member --regid=0 --clear-groups env XDG_RUNTIME_DIR=/run/member";
        let home = format!("HOME={home}");
        systemd.exec(&become_member.split(' ').chain([&home, "sh", "-c", line]).collect::<Vec<_>>())
    };
    let until_service = |property: &str, text: &str| {
        let unit = enable.split_whitespace().find(|word| word.contains("trainctl@")).unwrap();
        let show = format!("systemctl --user show --value -p {property} {unit}");
        eventually(text, || as_member(&show).contains(text).then_some(()));
    };
    login("start");
    as_member(&enable);
    until_service("StatusText", "training, attempt 1, step");
    eventually("a prune", || {
        as_member("systemctl --user show -p ExecMainCode -p Result 'trainctl-prune@*.service' --all")
            .contains("Result=success\nExecMainCode=1")
            .then_some(())
    });

    login("stop");
    let saved = saved_step(&project, &project.status()["receipt"]);
    login("start");
    until_service("StatusText", "training, attempt 2, step");
    assert_eq!(project.lines("launches"), ["0".to_owned(), saved.to_string()]);

    // A run that its operator has stopped stays so.
    as_member(&format!("trainctl graceful-stop -c '{}'", project.dir.display()));
    until_service("ActiveState", "inactive");
    login("restart");
    until_service("ExecMainCode", "1");
    assert_eq!(project.lines("launches").len(), 2);
}
