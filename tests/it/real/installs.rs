//! Tests each way to install trainctl, outside the checkout. It uses debug builds, which take a third of the time.

use std::path::{Path, PathBuf};

use super::*;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

#[track_caller]
fn sh(project: &Project, script: &str) -> String {
    let mut command = project.shell("bash");
    command
        .args(["-euc", script])
        .env("SOURCE", SOURCE)
        .env("BUILDS", Path::new(env!("CARGO_TARGET_TMPDIR")).join("installs"));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Creates a git repository from the working tree, including uncommitted changes.
fn with_a_repository() -> Project {
    let project = Project::empty(Docker, "run");
    sh(
        &project,
        "mkdir source; (cd \"$SOURCE\"; git ls-files -zco --exclude-standard | tar -c --null -T - --ignore-failed-read) | tar -xmC source
         cd source; git init -q; git add -A; git -c user.name=test -c user.email=test@localhost commit -qm all",
    );
    project
}

fn run_the_demo(project: &Project, binary: PathBuf) {
    for runtime in [Process, Docker] {
        let mut command = project.shell(&binary);
        command.args(demo_line(runtime).split(' ')).env("TMPDIR", &project.dir).env("PATH", demos_path());
        Running::spawn(command).finish().exits(0).says("Verified checkpoint").says("finished at step 150");
    }
}

/// Both ways are in one test because they share their builds.
#[test]
fn slow_docker_and_the_shim_work_from_a_git_url_and_from_a_package() {
    let project = with_a_repository();
    let install = "cargo install --quiet --locked --debug --target-dir \"$BUILDS\"";
    sh(&project, &format!("{install} --git \"file://$PWD/source\" --root from-git"));
    sh(
        &project,
        &format!(
            "(cd source; cargo package --quiet --locked --no-verify --target-dir ../packed); rm -rf source
             tar -xmf packed/package/*.crate; {install} --path trainctl-* --root from-crate; rm -r trainctl-*"
        ),
    );
    for root in ["from-git", "from-crate"] {
        run_the_demo(&project, project.dir.join(root).join("bin/trainctl"));
    }
}

#[test]
fn slow_docker_as_root_the_deb_runs_the_demo_and_its_upgrade_leaves_a_live_run_alone() {
    let project = Project::scripted(Docker, &[]);
    let package = sh(
        &project,
        &format!("strip -o small '{}'; \"$SOURCE/scripts/make-deb\" ./small .", project.binary().display()),
    );
    let dpkg = "dpkg --root=\"$PWD/host\" --log=/dev/null --force-depends --force-script-chrootless";
    let install = format!("mkdir -p host/var/lib/dpkg; {dpkg} --install {package}");
    sh(&project, &install);
    for file in ["man/man1/trainctl-graceful-stop.1.gz", "bash-completion/completions/trainctl", "trainctl/schema.json"]
    {
        assert!(project.exists(&format!("host/usr/share/{file}")), "{file}");
    }
    assert!(project.exists("host/etc/needrestart/conf.d/trainctl-package.conf"));
    let unit = project.dir.join("host/usr/lib/systemd/system/trainctl@.service");
    assert!(
        project.read(&format!("host{}", unit.read_link().unwrap().display())).contains("ExecStart=/usr/bin/trainctl ")
    );

    sh(&project, "host/usr/bin/trainctl start");
    let before = project.until_step(3);
    let (supervisor, ranks) = (before["supervisor_pid"].as_u64().unwrap(), rank_pids(&before));
    let is_outdated =
        || fs::read_link(format!("/proc/{supervisor}/exe")).unwrap().to_string_lossy().ends_with("(deleted)");
    sh(&project, &install);
    assert!(is_outdated());
    send(supervisor, Signal::SIGHUP);
    project.until_event("supervisor_started", 2);
    assert!(!is_outdated() && rank_pids(&project.until_step(project.trained() + 5)) == ranks);
    sh(&project, "host/usr/bin/trainctl graceful-stop");
    assert_eq!(project.lines("launches"), ["0"]);

    run_the_demo(&project, project.dir.join("host/usr/bin/trainctl"));
    sh(&project, &format!("{dpkg} --remove trainctl"));
    assert!(!unit.is_symlink() && !project.exists("host/usr/bin/trainctl"));
}
