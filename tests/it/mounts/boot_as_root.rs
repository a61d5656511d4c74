//! Tests the systemd service on a host where BeeGFS's own service mounts late and unmounts at shutdown.

use std::fs;
use std::os::unix::fs::symlink;

use toml::toml;

use crate::harness::Runtime::Process;
use crate::harness::*;

/// BeeGFS's client service. As shipped, it is not ordered before any other unit. Units cannot mount in this container,
/// so it asks `MOUNTER` to do so.
const CLIENT: &str = "[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -c 'sleep 4; touch /run/mount-it; until [ -e /run/mounted ]; do sleep 0.05; done'
ExecStop=sh -c 'touch /run/unmount-it; until [ -e /run/unmounted ]; do sleep 0.05; done'";

/// The script that mounts and unmounts on request. The host boots with an empty mount point, and keeps `/var/tmp`
/// across boots.
const MOUNTER: &str = r#"mkdir -p /run/beegfs /var/tmp "$root/var-tmp"; mount --bind "$root/var-tmp" /var/tmp
mount --bind "$root/mnt" /run/beegfs; umount "$root/mnt"
when() { until [ -e "/run/$1" ]; do sleep 0.05; done; }
{
  trap '' HUP
  when mount-it; ls -A "$root/mnt" >> "$root/below"; mount --bind /run/beegfs "$root/mnt"; touch /run/mounted
  when unmount-it; umount --lazy "$root/mnt"; touch "$root/unmounted" /run/unmounted
} >/dev/null 2>&1 &"#;

fn saves_before_the_unmount_and_resumes_after_the_mount(part: OnMount) {
    let project = Project::scripted_on(Process, part, Habits::BeeGfs, &["--step-time=0.1"]);
    project.configure(toml! { restart.max_without_progress = 3 });
    let root = project.root();
    // The service runs the binary that installed it, so that binary must be visible in the container.
    fs::copy(project.binary(), root.join("trainctl")).unwrap();
    let said = project.ok(&format!("install --root {}/host", root.display())).stdout;
    let unit = said.split_whitespace().find(|word| word.contains("trainctl@")).unwrap().trim_matches('\'');
    let units = root.join("host/etc/systemd/system");
    let wanted = units.join("default.target.wants");
    fs::create_dir(&wanted).unwrap();
    fs::write(units.join("beegfs-client.service"), CLIENT).unwrap();
    symlink("../beegfs-client.service", wanted.join("beegfs-client.service")).unwrap();
    symlink("../trainctl@.service", wanted.join(unit)).unwrap();
    let boot = |attempt: u64| {
        let systemd =
            Systemd::boot_after(&project, units.to_str().unwrap(), &format!("root={}\n{MOUNTER}", root.display()));
        let text = format!("training, attempt {attempt}, step");
        let show = ["systemctl", "show", "-p", "StatusText", unit];
        eventually(&text, || systemd.exec(&show).contains(&text).then_some(()));
        systemd
    };

    let systemd = boot(1);
    project.hold("save");
    std::thread::scope(|threads| {
        threads.spawn(|| systemd.shut_down());
        project.until_held("save");
        let_the_fault_last(1);
        let was_unmounted = root.join("unmounted").exists();
        project.release("save");
        assert!(!was_unmounted, "the mount went before the save was done");
    });
    assert!(root.join("unmounted").exists());
    let saved = saved_step(&project, &project.status()["receipt"]);
    assert_eq!(saved, project.trained());

    let _systemd = boot(2);
    assert_eq!((project.launches(), fs::read_to_string(root.join("below")).unwrap()), (vec![0, saved], String::new()));
}

#[test]
fn docker_real_systemd_waits_for_the_projects_mount_and_saves_before_it_goes() {
    saves_before_the_unmount_and_resumes_after_the_mount(OnMount::Everything);
}

#[test]
fn slow_docker_real_systemd_waits_for_the_checkpoints_mount_and_saves_before_it_goes() {
    saves_before_the_unmount_and_resumes_after_the_mount(OnMount::Checkpoints);
}
